"""Parameters that know their shape before they have memory, and are loaded piece by piece."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from paddle_moe import ops
from paddle_moe.formats import EIGHT_BIT_TWINS, FP8_FORMATS
from paddle_moe.ops.device import Device
from paddle_moe.ops.native import paddle
from paddle_moe.ops.quantized_rows import QuantizedRows


@dataclass(frozen=True)
class Precision:
    """Where and in what format matrices are kept. The default is the checkpoint's own format."""

    device: Device
    quant_type: str | None = None
    dtype: str | None = None
    """A 16-bit type rounds float32 weights. On a GPU it is also the type of the activations, so
    there it converts weights of the other 16-bit type too."""

    def unquantized(self) -> "Precision":
        return replace(self, quant_type=None)

    def at_least_8_bits(self) -> "Precision":
        return replace(self, quant_type=EIGHT_BIT_TWINS.get(self.quant_type or "", self.quant_type))

    def format_for(self, stored_types: Collection[str]) -> str:
        if stored_types and set(stored_types) <= set(FP8_FORMATS.values()):
            return self.quant_type or FP8_FORMATS[64 if FP8_FORMATS[64] in stored_types else 128]
        common = next(iter(stored_types)) if len(stored_types) == 1 else "float32"
        converts = common == "float32" or (self.device.is_gpu and self.dtype != "float32")
        return self.quant_type or (converts and self.dtype) or common


def inputs_per_scale(column_blocks: np.ndarray) -> int:
    """The largest FP8 group size for which each group lies within one stored block, or else 1."""
    edges = np.flatnonzero(np.diff(column_blocks)) + 1
    return next((group for group in FP8_FORMATS if not (edges % group).any()), 1)


class Matrix:
    """A packed matrix [outputs, inputs], or a stack of them.

    A rank whose shard is empty gets one channel of zeros, and so runs the same steps as the others.
    """

    value: ops.PackedWeight

    def __init__(self, shape: tuple[int, ...], precision: Precision) -> None:
        self.shape = tuple(max(size, 1) for size in shape)
        self.precision = precision
        self.stored_types: set[str] = set()

    @property
    def format(self) -> str:
        return self.precision.format_for(self.stored_types)

    @property
    def nbytes(self) -> int:
        return ops.PackedWeight.size(self.shape, self.format, self.precision.device)

    def allocate(self) -> None:
        self.value = ops.PackedWeight(self.shape, self.format, self.precision.device)

    def write_rows(self, rows: np.ndarray | QuantizedRows, start: int) -> None:
        """In a stack, `start` counts rows as if the matrices were concatenated."""
        device = self.precision.device
        if isinstance(rows, QuantizedRows):
            for group, name in FP8_FORMATS.items():
                if self.value.format == name:
                    scales = rows.scales[:, rows.column_groups[::group]].astype(np.float32)
                    codes = device.tensor(rows.codes)
                    return self.value.write_rows(codes, start, device.tensor(scales))
            rows = rows.dequantize()
        if not self.precision.quant_type:
            rows = rows.astype(self.value.format, copy=False)
        self.value.write_rows(device.tensor(rows), start)


class Vector:
    """A float32 norm weight or bias, multiplied by `scale` as it loads."""

    value: paddle.Tensor

    def __init__(self, size: int, device: Device, scale: float = 1.0) -> None:
        self.shape, self.nbytes = (max(size, 1),), 4 * size
        self._device, self._scale = device, scale

    def allocate(self) -> None:
        self._values = np.zeros(self.shape, np.float32)
        self.value = self._device.tensor(self._values)

    def write_rows(self, rows: np.ndarray, start: int) -> None:
        self._values[start : start + len(rows)] = rows.ravel().astype(np.float32) * self._scale
        self._device.refresh(self.value, self._values)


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
