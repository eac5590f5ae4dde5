"""The tensors of a safetensors checkpoint, read piece by piece."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path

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
    dtype: str
    _file: BufferedReader
    _offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def pieces(self) -> Iterator[tuple[int, np.ndarray]]:
        """(start, part) along the first axis. Each part is overwritten by the next."""
        count = self.shape[0]
        step = max(1, _PIECE_BYTES * count // self.nbytes)
        step = min(step // 64 * 64 or step, count)  # whole panels pack fastest
        buffer = np.empty((step, *self.shape[1:]), self.dtype)
        self._file.seek(self._offset)
        for start in range(0, count, step):
            piece = buffer[: count - start]
            if self._file.readinto(piece.view(np.uint8).data) != piece.nbytes:
                raise CheckpointError(f"{self.path} was cut short while {self.name} was being read")
            yield start, piece


def _list_tensors(path: Path, file: BufferedReader) -> Iterator[StoredTensor]:
    """safetensors checks the file and says what is in it. It is not asked for the data, as it reads
    the whole of a tensor to give any slice of it."""
    try:
        with safe_open(path, framework="numpy", backend="pread") as header:
            entries = {name: header.get_slice(name) for name in header.offset_keys()}
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is damaged or unreadable: {error}") from None
    # The format puts the tensors end to end, straight after the header and its length.
    offset = 8 + int.from_bytes(file.read(8), "little")
    for name, entry in entries.items():
        if entry.get_dtype() not in _FLOAT_TYPES:
            raise CheckpointError(
                f"{path}: {name} is {entry.get_dtype()}; only F32, F16 and BF16 are supported"
            )
        tensor = StoredTensor(
            name, path, tuple(entry.get_shape()), _FLOAT_TYPES[entry.get_dtype()], file, offset
        )
        offset += tensor.nbytes
        yield tensor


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
            for tensor in _list_tensors(path, files.enter_context(path.open("rb"))):
                if tensor.name in tensors:
                    raise CheckpointError(
                        f"{tensor.name} is in both {tensors[tensor.name].path} and {path}"
                    )
                tensors[tensor.name] = tensor
        yield tensors
