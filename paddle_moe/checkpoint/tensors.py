"""The tensors of a safetensors checkpoint, read piece by piece."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from paddle_moe.checkpoint.config import CheckpointError, Config

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# Small enough that a piece is still in the processor's cache when it is packed.
_PIECE_BYTES = 4 << 20


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    shape: tuple[int, ...]
    stored_type: str
    _slicer: Any

    @property
    def dtype(self) -> str:
        if self.stored_type not in _FLOAT_TYPES:
            raise CheckpointError(
                f"{self.path}: {self.name} is {self.stored_type}; only F32, F16 and BF16 are supported"
            )
        return _FLOAT_TYPES[self.stored_type]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def pieces(self) -> Iterator[tuple[int, np.ndarray]]:
        """(start, part) along the first axis."""
        count = self.shape[0]
        step = max(1, _PIECE_BYTES * count // self.nbytes)
        step = step // 64 * 64 or step  # whole panels pack fastest
        for start in range(0, count, step):
            with _naming(self.path):
                piece = self._slicer[start : min(start + step, count)]
            yield start, piece


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is damaged or unreadable: {error}") from None


def weight_files(folder: Path) -> list[str]:
    """The names of the files that hold a folder's weights, whether or not they are there."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    weight_map = Config.read(folder / INDEX_FILE).section("weight_map")
    for tensor, name in weight_map.items():
        if not isinstance(name, str) or Path(name).name != name:
            raise weight_map.refuse(tensor, f"must name a file in the same folder, got {name!r}")
    return sorted({name for _, name in weight_map.items()})


@contextmanager
def open_tensors(folder: Path) -> Iterator[dict[str, StoredTensor]]:
    """Every tensor by name, in file order.

    Files are read, not mapped: mapped pages would count as this process's memory, and a file
    replaced under a mapping kills the process.
    """
    tensors: dict[str, StoredTensor] = {}
    with ExitStack() as files:
        for path in (folder / name for name in weight_files(folder)):
            if not path.exists():
                raise CheckpointError(
                    f"{path} is missing; weights must be in the safetensors format"
                )
            with _naming(path):
                file = files.enter_context(safe_open(path, framework="numpy", backend="pread"))
            for name in file.offset_keys():
                if name in tensors:
                    raise CheckpointError(f"{name} is in both {tensors[name].path} and {path}")
                slicer = file.get_slice(name)
                tensors[name] = StoredTensor(
                    name, path, tuple(slicer.get_shape()), slicer.get_dtype(), slicer
                )
        yield tensors
