"""Random weights in each format that is timed."""

from typing import Any, NamedTuple

import torch

from paddle_moe.ops.reference import GROUPWISE_FORMATS
from tools.gpu.timing.workload import arange, normal
from tools.gpu.torch_target import TorchTarget

FOUR_BIT_FORMATS = ("weight_only_int4", "AWQ", "Q4_K")
QUANTIZED_FORMATS = ("weight_only_int8", "fp8", *FOUR_BIT_FORMATS)


class Weight(NamedTuple):
    ours: Any
    values: torch.Tensor
    """The same weight in bfloat16."""
    nbytes: int


def _rows_of_codes(format: str, floats: torch.Tensor, std: float) -> dict[str, torch.Tensor]:
    """The arguments of `write_rows` for a format that is not packed from floats."""
    rows, inputs = floats.shape

    def each(size: int, values: list[float], dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device=floats.device).repeat(
            rows, -(-inputs // size)
        )

    if format == "fp8":
        codes = (floats / std).to(torch.float8_e4m3fn).view(torch.uint8)
        return {"rows": codes, "scales": each(128, [std])}
    step = std / 4
    codes = (floats / step + 8).round_().clamp_(0, 15).to(torch.uint8)
    if format == "AWQ":
        scales, group_bytes = each(128, [step]), each(128, [0], torch.uint8)
    else:
        scales, group_bytes = each(256, [step, step]), each(32, [1, 8], torch.uint8)
    return {"rows": codes, "scales": scales, "group_bytes": group_bytes}


def _dequantized(target: TorchTarget, packed: Any, shape: tuple[int, ...]) -> torch.Tensor:
    """Multiplies the identity by each matrix. The cases check such a GEMM against NumPy."""
    device, inputs = target.device, shape[-1]
    count = len(packed.data)
    identity = torch.eye(inputs, dtype=torch.bfloat16, device=device)
    rows = arange(device, count + 1) * inputs, arange(device, inputs).repeat(count)
    transposed = target.ops.grouped_matmul(identity, packed, *rows).view(count, inputs, -1)
    return transposed.mT.contiguous().view(shape)


def random_weight(target: TorchTarget, format: str, *shape: int, gain: float = 1) -> Weight:
    """A matrix or a stack of them, which multiplies the size of its inputs by about `gain`."""
    std = gain * shape[-1] ** -0.5
    floats = normal(target.device, *shape).mul_(std)
    if format == "bfloat16":
        return Weight(floats, floats, floats.nbytes)
    name = f"groupwise:{GROUPWISE_FORMATS[format]}" if format in GROUPWISE_FORMATS else format
    packed, rows = target.ops.PackedWeight(shape, name), floats.view(-1, shape[-1])
    if format.startswith("weight_only"):
        packed.write_rows(rows)
    else:
        packed.write_rows(**_rows_of_codes(format, rows, std))
    return Weight(packed, _dequantized(target, packed, shape), packed.data.nbytes)
