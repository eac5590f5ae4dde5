"""The tensors of a safetensors file.

It is read, not mapped: mapped pages would count as this process's memory, and a file replaced under
a mapping kills the process.
"""

import os
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from paddle_moe.checkpoint.config import CheckpointError
from paddle_moe.checkpoint.stored import StoredTensor, as_matrix

_FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn"}
# Reading this much costs about as long as a further system call.
_WORTH_SKIPPING_BYTES = 4096


def _tensor(
    name: str, path: Path, file: BufferedReader, offset: int, shape: tuple[int, ...], dtype: str
) -> StoredTensor:
    element_bytes, width = np.dtype(dtype).itemsize, as_matrix(shape)[1]

    def fill(target: np.ndarray, row: int, column: int) -> None:
        at = offset + (row * width + column) * element_bytes
        if os.preadv(file.fileno(), [target.data], at) != target.nbytes:
            raise CheckpointError(f"{path} was cut short while {name} was being read")

    def read_block(rows: range, columns: range) -> np.ndarray:
        if (width - len(columns)) * element_bytes < _WORTH_SKIPPING_BYTES:
            block = np.empty((len(rows), width * element_bytes), np.uint8)
            fill(block, rows.start, 0)
            return block.view(dtype)[:, columns.start : columns.stop]
        block = np.empty((len(rows), len(columns) * element_bytes), np.uint8)
        for row, target in zip(rows, block, strict=True):
            fill(target, row, columns.start)
        return block.view(dtype)

    return StoredTensor(name, path, shape, dtype, read_block)


def list_tensors(path: Path, file: BufferedReader) -> Iterator[StoredTensor]:
    """safetensors checks the file and says what is in it. It is not asked for the data, as it reads
    the whole of a tensor to give any slice of it."""
    try:
        with safe_open(path, framework="numpy", backend="pread") as header:
            entries = {name: header.get_slice(name) for name in header.offset_keys()}
            from_paddle = (header.metadata() or {}).get("format") in ("np", "pd")
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is damaged or unreadable: {error}") from None
    types = _FLOAT_TYPES | ({"U16": "bfloat16"} if from_paddle else {})
    # The format puts the tensors end to end, straight after the header and its length.
    offset = 8 + int.from_bytes(file.read(8), "little")
    for name, entry in entries.items():
        if entry.get_dtype() not in types:
            raise CheckpointError(
                f"{path}: {name} is {entry.get_dtype()}; supported are {', '.join(_FLOAT_TYPES)}"
            )
        shape, dtype = tuple(entry.get_shape()), types[entry.get_dtype()]
        tensor = _tensor(name, path, file, offset, shape, dtype)
        offset += tensor.nbytes
        yield tensor
