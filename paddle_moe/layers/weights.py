"""Parameters that know their shape before they have memory, and are filled piece by piece."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np

from paddle_moe import ops
from paddle_moe.ops.device import Device
from paddle_moe.ops.native import paddle


@dataclass(frozen=True)
class Precision:
    """How matrices are held. By default, exactly as the checkpoint has them."""

    device: Device
    quant_type: str | None = None
    dtype: str | None = None
    """If 16 bits, float32 weights are rounded to it; on a GPU, where it is also the type of the
    activations, so are weights of the other 16-bit type."""

    def unquantized(self) -> "Precision":
        return replace(self, quant_type=None)

    def format_for(self, stored_types: Collection[str]) -> str:
        common = next(iter(stored_types)) if len(stored_types) == 1 else "float32"
        converts = common == "float32" or (self.device.is_gpu and self.dtype != "float32")
        return self.quant_type or (converts and self.dtype) or common


class Matrix:
    """A packed matrix [outputs, inputs], or a stack of them."""

    value: ops.PackedWeight

    def __init__(self, shape: tuple[int, ...], precision: Precision) -> None:
        self.shape = shape
        self.precision = precision

    def nbytes(self, stored_types: Collection[str]) -> int:
        return ops.PackedWeight.size(
            self.shape, self.precision.format_for(stored_types), self.precision.device
        )

    def allocate(self, stored_types: Collection[str]) -> None:
        self.value = ops.PackedWeight(
            self.shape, self.precision.format_for(stored_types), self.precision.device
        )

    def weight_loader(self, loaded_weight: np.ndarray, start: int = 0) -> None:
        """Writes `loaded_weight` from index `start` of the first axis."""
        if not self.precision.quant_type:
            loaded_weight = loaded_weight.astype(self.value.format, copy=False)
        rows = self.precision.device.tensor(loaded_weight.reshape(-1, self.shape[-1]))
        self.value.write_rows(rows, start * (self.shape[1] if len(self.shape) == 3 else 1))


class Vector:
    """A float32 norm weight or bias, multiplied by `scale` as it loads."""

    value: paddle.Tensor

    def __init__(self, size: int, device: Device, scale: float = 1.0) -> None:
        self.shape = (size,)
        self._device, self._scale = device, scale

    def nbytes(self, stored_types: Collection[str]) -> int:
        return 4 * self.shape[0]

    def allocate(self, stored_types: Collection[str]) -> None:
        self._values = np.zeros(self.shape, np.float32)
        self.value = self._device.tensor(self._values)

    def weight_loader(self, loaded_weight: np.ndarray, start: int = 0) -> None:
        self._values[start : start + len(loaded_weight)] = (
            loaded_weight.astype(np.float32) * self._scale
        )
        self._device.refresh(self.value, self._values)


@dataclass(frozen=True)
class Source:
    """A checkpoint tensor, and the parameter that it fills from index `start` of the first axis."""

    name: str
    shape: tuple[int, ...]
    parameter: Matrix | Vector
    start: int = 0


def whole(name: str, parameter: Matrix | Vector) -> Source:
    return Source(name, parameter.shape, parameter)


def stacked(parts: dict[str, int], parameter: Matrix | Vector) -> Iterator[Source]:
    """Tensors of the given lengths that follow one another along the parameter's first axis."""
    start = 0
    for name, length in parts.items():
        yield Source(name, (length, *parameter.shape[1:]), parameter, start)
        start += length
