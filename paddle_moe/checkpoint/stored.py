"""A tensor in a checkpoint, or a view of one, read piece by piece."""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from io import BufferedReader
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np

from paddle_moe.config import CheckpointError
from paddle_moe.ops.quantized_rows import Encoding, QuantizedRows

# Small enough that a piece is still in the processor's cache when it is packed.
_PIECE_BYTES = 4 << 20
# A piece of a transposed matrix takes a part of every stored row, and longer parts read faster.
_TRANSPOSED_PIECES = 8
_TRANSPOSE_STEP = 64
# Reading this much takes about as long as the system call that would skip it.
_WORTH_SKIPPING_BYTES = 4096


def _transpose(matrix: np.ndarray) -> np.ndarray:
    """Transposes in bands that stay in the processor's cache, which is several times faster."""
    bits = matrix.view(f"u{matrix.itemsize}")
    out = np.empty(bits.shape[::-1], bits.dtype)
    for first in range(0, len(bits), _TRANSPOSE_STEP):
        out[:, first : first + _TRANSPOSE_STEP] = bits[first : first + _TRANSPOSE_STEP].T
    return out.view(matrix.dtype)


def as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    """The 2-D shape: a stack's matrices are concatenated, and a vector is one column."""
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else (math.prod(shape), 1)


@dataclass(frozen=True, eq=False)
class StoredTensor:
    name: str
    path: Path
    shape: tuple[int, ...]
    dtype: str
    read_block: Callable[[range, range], Any]
    """Reads a range of rows and of columns of the stored tensor, in its `as_matrix` shape. It
    returns `QuantizedRows` if there is an encoding, and otherwise an array."""
    transposed: bool = False
    rows: np.ndarray | range | None = None
    """The rows that this view keeps, or None for all."""
    first_column: int = 0
    encoding: Encoding | None = None
    read_groups: Callable[[], np.ndarray] | None = None
    """Reads each stored column's group, if the groups are not runs of columns."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def expect_shape(self, shape: tuple[int, ...]) -> None:
        if self.shape != shape:
            order = -1 if self.transposed else 1
            raise CheckpointError(
                f"{self.path}: {self.name} has shape {list(self.shape[::order])}, "
                f"but config.json implies {list(shape[::order])}"
            )

    def transpose(self) -> "StoredTensor":
        return replace(self, shape=self.shape[::-1], transposed=not self.transposed)

    def select(self, rows: np.ndarray | range) -> "StoredTensor":
        kept = rows if self.rows is None else np.asarray(self.rows)[np.asarray(rows, int)]
        return replace(self, shape=(len(rows), *self.shape[1:][-1:]), rows=kept)

    def select_columns(self, columns: range) -> "StoredTensor":
        first = self.first_column + columns.start
        return replace(self, shape=(*self.shape[:-1], len(columns)), first_column=first)

    def unstack(self, index: int, transposed: bool = False) -> "StoredTensor":
        """One matrix or vector of a whole stack. A matrix may be transposed."""
        _, *shape = self.shape
        if len(shape) == 1:  # a vector is a column, and the stack holds it as a row
            return replace(self, shape=(*shape,), transposed=True, first_column=index)
        first = index * shape[0]
        if transposed:
            return replace(self, shape=(*shape[::-1],), transposed=True, first_column=first)
        return self.select(range(first, first + shape[0]))

    def column_groups(self) -> np.ndarray:
        """The quantisation group of each column of this view."""
        assert self.encoding
        columns = self.first_column + np.arange(self.shape[-1])
        return self.read_groups()[columns] if self.read_groups else columns // self.encoding.group

    def pieces(self) -> Iterator[tuple[int, Any]]:
        """Reads the tensor in pieces of bounded size, each with the index of its first row."""
        count, width = as_matrix(self.shape)
        rows = np.arange(count) if self.rows is None else np.asarray(self.rows)
        budget = _PIECE_BYTES * (_TRANSPOSED_PIECES if self.transposed else 1)
        step = max(1, budget // (width * np.dtype(self.dtype).itemsize))
        step = step // 64 * 64 or step  # whole panels pack fastest
        start, columns = 0, range(self.first_column, self.first_column + width)
        for part in np.split(rows, np.flatnonzero(np.diff((rows - rows[0]) // step)) + 1):
            span = range(part.min(), part.max() + 1)
            if self.transposed:
                block = _transpose(self.read_block(columns, span))
            else:
                block = self.read_block(span, columns)
            yield start, block if (np.diff(part) == 1).all() else block[part - span.start]
            start += len(part)

    def read(self) -> np.ndarray:
        """Reads the whole view. Quantised values come as float32."""
        pieces = [piece.dequantize() if self.encoding else piece for _, piece in self.pieces()]
        return np.concatenate(pieces).reshape(self.shape)


def quantized_tensor(
    name: str,
    path: Path,
    shape: tuple[int, ...],
    encoding: Encoding,
    read_rows: Callable[[range], QuantizedRows],
    read_groups: Callable[[], np.ndarray] | None = None,
) -> StoredTensor:
    """A matrix [outputs, inputs] or a stack of them. `read_rows` reads whole rows, numbered through
    the stack. With act-order, `read_groups` reads each column's group."""

    def read_block(rows: range, columns: range) -> QuantizedRows:
        block = read_rows(rows)
        if not block.has_finite_scales():
            raise CheckpointError(f"{path}: {name} has a scale that is not finite")
        if read_groups:
            block = replace(block, given_groups=read_groups())
        return block.select_columns(columns)

    return StoredTensor(
        name, path, shape, "uint8", read_block, encoding=encoding, read_groups=read_groups
    )


def tensor_in_file(
    name: str, path: Path, file: BufferedReader, offset: int, shape: tuple[int, ...], dtype: str
) -> StoredTensor:
    """A row-major tensor that starts at `offset`. It is read, not mapped: mapped pages would count
    as this process's memory, and a file replaced under a mapping kills the process."""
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
