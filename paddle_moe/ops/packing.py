"""Weights in the layout that the kernels stream."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from paddle_moe.formats import QUANT_TYPES
from paddle_moe.ops.device import Device
from paddle_moe.ops.native import call, library, paddle


class PackedWeight(paddle.nn.Layer):
    """A matrix [outputs, inputs] or a stack [experts, outputs, inputs], packed.

    It is a layer with one buffer, so a model that holds one can be exported.
    """

    def __init__(self, shape: Sequence[int], format: str, device: Device | None = None) -> None:
        """Reserves an all-zero weight; `format` is a floating-point type, a quant_type, or for
        E4M3 codes with a scale for every 128 or 64 inputs, fp8 or fp8_by_64."""
        super().__init__()
        self.shape = tuple(shape)
        self.format = format
        device = device or Device.named(None)
        groups = math.prod(self.shape[:-2])
        self.register_buffer(
            "data", device.zeros((groups, self.size(shape[-2:], format, device)), "uint8")
        )

    @staticmethod
    def size(shape: Sequence[int], format: str, device: Device) -> int:
        """The bytes that a weight of this shape and format takes."""
        if len(shape) not in (2, 3):
            raise ValueError(f"pack: weight must have 2 or 3 axes, got shape {list(shape)}")
        return math.prod(shape[:-2]) * library.packed_bytes(device.handle, format, *shape[-2:])

    def write_rows(
        self, rows: paddle.Tensor, first_row: int = 0, scales: paddle.Tensor | None = None
    ) -> None:
        """Packs `rows` [count, inputs] in place. Rows are counted through all experts.

        For an FP8 format the rows are uint8 codes, and `scales` is [count, groups of inputs].
        """
        op, tensors = ("pack_rows", [rows]) if scales is None else ("pack_fp8_rows", [rows, scales])
        call(op, self.data, *tensors, self.format, *self.shape[-2:], first_row)

    def extra_repr(self) -> str:
        return f"shape={list(self.shape)}, format={self.format}"


Weight: TypeAlias = paddle.Tensor | PackedWeight


def check_quant_type(quant_type: str | None) -> None:
    if quant_type is not None and quant_type not in QUANT_TYPES:
        raise ValueError(f"quant_type must be one of {', '.join(QUANT_TYPES)}; got {quant_type!r}")


def pack(weight: paddle.Tensor, quant_type: str | None = None) -> PackedWeight:
    """A packed copy of a float32, float16 or bfloat16 weight: exact without `quant_type`."""
    check_quant_type(quant_type)
    if not isinstance(weight, paddle.Tensor):
        raise TypeError(f"pack: weight must be a paddle.Tensor, got {type(weight).__name__}")
    packed = PackedWeight(
        weight.shape, quant_type or weight.dtype.name.lower(), Device(weight.place)
    )
    packed.write_rows(weight.detach().reshape([-1, weight.shape[-1]]))
    return packed


def split_weight(weight: Weight) -> tuple[paddle.Tensor, tuple[str, int, int]]:
    """A weight as the native ops take it: a tensor, and three attributes that describe it."""
    if isinstance(weight, PackedWeight):
        return weight.data, (weight.format, weight.shape[-2], weight.shape[-1])
    return weight, ("plain", 0, 0)
