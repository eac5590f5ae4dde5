"""Weights packed in the order in which the kernels read them."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from paddle_moe.formats import QUANT_TYPES, check_gpu_format
from paddle_moe.ops.device import Device
from paddle_moe.ops.native import call, library, paddle

__all__ = ["PackedWeight", "pack"]


class PackedWeight(paddle.nn.Layer):
    """A matrix [outputs, inputs] or a stack [experts, outputs, inputs], packed.

    It is a layer with one buffer, so a model that holds one can be exported.
    """

    def __init__(
        self,
        shape: Sequence[int],
        format: str,
        device: Device | None = None,
        *,
        data: paddle.Tensor | None = None,
    ) -> None:
        """Reserves an all-zero weight, unless `data` has one that is packed already.

        `format` is a floating-point type, a quant_type, a groupwise
        format, or fp8 or fp8_by_64, which are E4M3 with one scale per 128 or 64 inputs."""
        super().__init__()
        self.shape = tuple(shape)
        self.format = format
        if data is None:
            device = device or Device.named(None)
            groups = math.prod(self.shape[:-2])
            data = device.zeros((groups, self.size(shape[-2:], format, device)), "uint8")
        self.register_buffer("data", data)

    @staticmethod
    def size(shape: Sequence[int], format: str, device: Device) -> int:
        """Returns the bytes that a packed weight of this shape and format takes."""
        if len(shape) not in (2, 3):
            raise ValueError(f"pack: weight must have 2 or 3 axes, got shape {list(shape)}")
        if device.is_gpu:
            check_gpu_format(format)
        return math.prod(shape[:-2]) * library.packed_bytes(device.handle, format, *shape[-2:])

    def write_rows(
        self,
        rows: paddle.Tensor,
        first_row: int = 0,
        scales: paddle.Tensor | None = None,
        *,
        group_bytes: paddle.Tensor | None = None,
        order: paddle.Tensor | None = None,
        feedback: paddle.Tensor | None = None,
    ) -> None:
        """Packs `rows` [count, inputs] in place. Rows are numbered through all the experts.

        With `scales` [count, groups of inputs], the rows are uint8 codes that are kept as they are,
        which FP8 and the groupwise formats require. docs/ops.md has the other arguments.
        """
        call("pack", rows, *weight_arguments(self), scales, group_bytes, order, feedback, first_row)

    def extra_repr(self) -> str:
        return f"shape={list(self.shape)}, format={self.format}"


Weight: TypeAlias = paddle.Tensor | PackedWeight


def pack(weight: paddle.Tensor, quant_type: str | None = None) -> PackedWeight:
    """Packs a copy of a float32, float16 or bfloat16 weight. Without `quant_type` it is exact."""
    if quant_type is not None and quant_type not in QUANT_TYPES:
        raise ValueError(f"quant_type must be one of {', '.join(QUANT_TYPES)}; got {quant_type!r}")
    if not isinstance(weight, paddle.Tensor):
        raise TypeError(f"pack: weight must be a paddle.Tensor, got {type(weight).__name__}")
    packed = PackedWeight(
        weight.shape, quant_type or weight.dtype.name.lower(), Device(weight.place)
    )
    packed.write_rows(weight.detach().reshape([-1, weight.shape[-1]]))
    return packed


def weight_arguments(weight: Weight) -> tuple[paddle.Tensor, str, int, int]:
    """Returns what the native ops take for a weight: its tensor, format, outputs and inputs."""
    if isinstance(weight, PackedWeight):
        return weight.data, weight.format, weight.shape[-2], weight.shape[-1]
    return weight, "plain", 0, 0
