"""Block-scaled FP8 checkpoints, as DeepSeek-V3 and Qwen3 ship them."""

import numpy as np

from paddle_moe.checkpoint.stored import StoredTensor, quantized_tensor
from paddle_moe.config import CheckpointError, Config, ModelFolder
from paddle_moe.ops.quantized_rows import Encoding, QuantizedRows

MODELOPT_FILE = "hf_quant_config.json"
_METHOD_KEYS = (
    "quant_method",  # Hugging Face
    "weight_quantize_algo",  # PaddleNLP
    "quant_type",
    "quant_algo",  # ModelOpt
    "quantization",  # FastDeploy
    "dense_quant_type",
    "moe_quant_type",
    "bits",  # MLX
    "load_in_8bit",  # bitsandbytes
    "load_in_4bit",
)
_SCALES = "_scale_inv"


def _refuse_any_method(config: Config, key: str) -> None:
    section = config.section(key)
    if section.get("is_quantized") is False:  # FastDeploy would quantise floats as it loads them
        return
    for name in filter(section.get, _METHOD_KEYS):
        raise config.refuse(
            key,
            f"({name} {section.get(name)!r}) is not supported; "
            "use quant_type on the original model",
        )


def refuse_modelopt(folder: ModelFolder) -> None:
    """ModelOpt announces its checkpoints in a file of its own."""
    _refuse_any_method(Config.read(folder / MODELOPT_FILE, optional=True), "quantization")


def fp8_block(config: Config) -> tuple[int, int] | None:
    """The FP8 block's shape, or None if unquantised. Other quantisation methods are refused."""
    section = config.section("quantization_config")
    if section.get("quant_method") != "fp8":
        _refuse_any_method(config, "quantization_config")
        for key in ("compression_config", "quantization"):
            if isinstance(config.get(key), dict):
                _refuse_any_method(config, key)
        config.require("is_quantized", False)
        return None
    section.require("fmt", "e4m3")
    section.require("activation_scheme", "dynamic")
    block = section.sequence("weight_block_size")
    if len(block) != 2 or not all(type(side) is int and 0 < side < 1 << 24 for side in block):
        raise section.refuse("weight_block_size", f"must be two positive integers, got {block}")
    return block[0], block[1]


def _scaled(codes: StoredTensor, table: StoredTensor, block: tuple[int, int]) -> StoredTensor:
    encoding = Encoding("e4m3", block[1], "float32", rows_per_scale=block[0])

    def read_rows(rows: range) -> QuantizedRows:
        matrices, own_rows = np.divmod(rows, codes.shape[-2])
        scales = table.select(matrices * table.shape[-2] + own_rows // block[0]).read()
        stored = codes.read_block(rows, range(codes.shape[-1]))
        return QuantizedRows(encoding, stored.view(np.uint8), scales)

    return quantized_tensor(codes.name, codes.path, codes.shape, encoding, read_rows)


def attach_scales(tensors: dict[str, StoredTensor], config: Config) -> dict[str, StoredTensor]:
    """Joins each FP8 tensor with its scales, which are an entry of their own."""
    block, joined = fp8_block(config), dict(tensors)
    for name, tensor in tensors.items():
        if tensor.dtype != "float8_e4m3fn":
            continue
        where, table = f"{tensor.path}: {name} is FP8", joined.pop(name + _SCALES, None)
        if not block:
            raise CheckpointError(f"{where}, but config.json has no quantization_config for that")
        if not table or len(tensor.shape) < 2:
            raise CheckpointError(f"{where}, and must be a matrix with a {name}{_SCALES}")
        *stack, rows, columns = tensor.shape
        table.expect_shape((*stack, -(-rows // block[0]), -(-columns // block[1])))
        joined[name] = _scaled(tensor, table, block)
    return joined
