"""Parameters that know their shape before they have memory, and are loaded piece by piece."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from paddle_moe import ops
from paddle_moe.formats import EIGHT_BIT_TWINS
from paddle_moe.ops.device import Device
from paddle_moe.ops.exact_formats import (
    GROUPWISE,
    GroupwiseFormat,
    QuantizedPart,
    exact_format,
    pack_arguments,
)
from paddle_moe.ops.native import paddle
from paddle_moe.ops.quantized_rows import QuantizedRows

# Attention's query, key and value projections, the routed experts, and the layers' other matrices.
Part = Literal["qkv", "experts", "dense"]


@dataclass(frozen=True)
class Precision:
    """Where and in what format matrices are kept. The default is the checkpoint's own format."""

    device: Device
    quant_type: str | None = None
    dtype: str | None = None
    """A 16-bit type rounds float32 weights. On a GPU it is also the type of the activations, so
    there it converts weights of the other 16-bit type too."""
    exact_activations: bool = False
    """Keeps the CPU from rounding the activations of a quantised checkpoint to int8."""
    eight_bit_parts: tuple[Part, ...] = ()

    def of(self, part: Part) -> "Precision":
        return self.at_least_8_bits() if part in self.eight_bit_parts else self

    def unquantized(self) -> "Precision":
        return replace(self, quant_type=None)

    def exact(self) -> "Precision":
        return replace(self, quant_type=None, exact_activations=True)

    def at_least_8_bits(self) -> "Precision":
        return replace(self, quant_type=EIGHT_BIT_TWINS.get(self.quant_type or "", self.quant_type))

    def float_format(self, stored_types: Collection[str]) -> str:
        common = next(iter(stored_types)) if len(stored_types) == 1 else "float32"
        converts = common == "float32" or (self.device.is_gpu and self.dtype != "float32")
        return (converts and self.dtype) or common

    def kept_format(self, packed: str) -> str | None:
        """The format as which the CPU uses a packed matrix, or None if `dtype` converts it."""
        if packed.startswith(GROUPWISE):
            activations = self.groupwise_activations
            return str(replace(GroupwiseFormat.parse(packed), activations=activations))
        return packed if packed != "float32" or self.dtype in (None, packed) else None

    @property
    def groupwise_activations(self) -> str:
        return "float" if self.exact_activations or self.dtype == "float32" else "int8"


class Matrix:
    """A packed matrix [outputs, inputs], or a stack of them.

    A rank whose shard is empty gets one channel of zeros, and so runs the same steps as the others.
    """

    value: ops.PackedWeight

    def __init__(self, shape: tuple[int, ...], precision: Precision) -> None:
        self.shape = tuple(max(size, 1) for size in shape)
        self.precision = precision
        self.stored_types: set[str | QuantizedPart] = set()
        """A dtype or a summary for each tensor that it will load."""
        self.is_mapped = False
        self.observer: Callable[..., None] | None = None
        """Calibration sets this, to be called with the matrix and its inputs at each use."""

    @property
    def format(self) -> str:
        if self.is_mapped:
            return self.value.format
        precision, stored = self.precision, self.stored_types
        if precision.quant_type:
            return precision.quant_type
        dtypes = {kind for kind in stored if isinstance(kind, str)}
        if not (parts := [kind for kind in stored if isinstance(kind, QuantizedPart)]):
            return precision.float_format(dtypes)
        exact = not dtypes and exact_format(parts, self.shape[-1], precision.groupwise_activations)
        return exact or precision.float_format({"float32"})

    @property
    def nbytes(self) -> int:
        return ops.PackedWeight.size(self.shape, self.format, self.precision.device)

    def allocate(self) -> None:
        self.value = ops.PackedWeight(self.shape, self.format, self.precision.device)

    def map(self, data: np.ndarray, format: str) -> None:
        """Uses bytes that are packed for the CPU in place, instead of allocating and loading."""
        self.value = ops.PackedWeight(self.shape, format, data=self.precision.device.tensor(data))
        self.is_mapped = True

    def free(self) -> None:
        del self.value

    def write_rows(self, rows: np.ndarray | QuantizedRows, start: int) -> None:
        """In a stack, `start` counts rows as if the matrices were concatenated."""
        upload, format = self.precision.device.tensor, self.value.format
        if isinstance(rows, QuantizedRows):
            if arrays := pack_arguments(rows, format):
                tensors = {name: upload(array) for name, array in arrays.items()}
                return self.value.write_rows(first_row=start, **tensors)
            rows = rows.dequantize()
        if not self.precision.quant_type:
            rows = rows.astype(format, copy=False)
        self.value.write_rows(upload(rows), start)


class Vector:
    """A float32 norm weight or bias, or a stack of them, multiplied by `scale` as it loads."""

    value: paddle.Tensor
    is_mapped = False

    def __init__(
        self, size: int, device: Device, scale: float = 1.0, *, stack: tuple[int, ...] = ()
    ) -> None:
        self.shape, self.nbytes = (max(size, 1),), 4 * size * math.prod(stack)
        self._stack = stack
        self._device, self._scale = device, scale

    def allocate(self) -> None:
        self._values = np.zeros((*self._stack, *self.shape), np.float32)
        self.value = self._device.tensor(self._values)

    def free(self) -> None:
        del self.value

    def write_rows(self, rows: np.ndarray, start: int) -> None:
        """In a stack, `start` counts as if the vectors were concatenated."""
        stop, stride = start + len(rows), self._values[0].size
        self._values.reshape(-1)[start:stop] = rows.ravel().astype(np.float32) * self._scale
        first, end = start // stride, -(-stop // stride)
        self._device.refresh(self.value._slice(first, end), self._values[first:end])

    def item(self) -> float:
        """The one value of a scalar, from the host's copy."""
        return self._values.item()


@dataclass(frozen=True, eq=False)
class WeightSource:
    """A checkpoint tensor, and the parameter that it fills from row `start`."""

    name: str
    shape: tuple[int, ...]
    parameter: Matrix | Vector
    start: int = 0
    rows: np.ndarray | range | None = None
    """The tensor's rows to load, in order. The default is all."""
    transposed: bool = False
    columns: range | None = None
    offset: float = 0.0
    """Added to the whole tensor, before it is equalised, sharded or exported."""
