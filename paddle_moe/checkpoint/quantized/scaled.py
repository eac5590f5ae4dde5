"""Weights whose codes and scales are stored row by row: FP8, integers, MXFP4 and NVFP4."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from paddle_moe.checkpoint.quantized.parts import (
    FLOATS,
    WHOLE,
    Parts,
    Shape,
    ceil_div,
    read_span,
    unpack_along_rows,
)
from paddle_moe.checkpoint.stored import StoredTensor
from paddle_moe.ops.quantized_rows import Encoding, QuantizedRows

FP8 = "float8_e4m3fn"
MXFP4_GROUP, NVFP4_GROUP = 32, 16
MXFP4 = Encoding("e2m1", MXFP4_GROUP, "bfloat16")
# The E8M0 scales of the Microscaling formats are powers of two, and their last code is NaN.
_E8M0 = np.append(np.exp2(np.arange(255) - 127.0), np.nan).astype(ml_dtypes.bfloat16)
_HALVED_E8M0 = (_E8M0.astype(np.float64) / 2).astype(ml_dtypes.bfloat16)


@dataclass(frozen=True)
class Tiling:
    """The rows and columns of a matrix that share a scale."""

    rows: int
    columns: int

    def table_shapes(self, shape: Shape) -> list[Shape]:
        """The shapes that tools give to a table with an entry for each tile."""
        *stack, outputs, inputs = shape
        down, across = ceil_div(outputs, self.rows), ceil_div(inputs, self.columns)
        shapes = [(*stack, down, across)]
        if self.columns == WHOLE:
            shapes.append((*stack, down))
        if self == PER_TENSOR:
            shapes += [(*stack,), (1,), ()]
        return shapes

    def read(self, table: StoredTensor, shape: Shape, rows: range) -> np.ndarray:
        """Each row's entries of such a table."""
        outputs, across = shape[-2], ceil_div(shape[-1], self.columns)
        if self.rows == 1:
            return read_span(table, rows, across)
        matrices, own_rows = np.divmod(np.arange(rows.start, rows.stop), outputs)
        tiles = matrices * ceil_div(outputs, self.rows) + own_rows // self.rows
        if math.prod(table.shape) == 1:  # one scale may serve a whole stack
            tiles[:] = 0
        return read_span(table, range(tiles[0], tiles[-1] + 1), across)[tiles - tiles[0]]


PER_TENSOR, PER_ROW = Tiling(WHOLE, WHOLE), Tiling(1, WHOLE)


def fp8_encoding(tiling: Tiling, scale_dtype: str = "float32", inputs: int = WHOLE) -> Encoding:
    if tiling.columns == WHOLE:
        return Encoding("e4m3", inputs, scale_dtype)
    return Encoding("e4m3", tiling.columns, scale_dtype, rows_per_scale=tiling.rows)


def nvfp4_encoding(inputs: int = WHOLE) -> Encoding:
    return Encoding("e2m1", NVFP4_GROUP, "float32", ceil_div(inputs, NVFP4_GROUP), "e4m3")


def first_that_fits(tilings: list[Tiling], table: StoredTensor | None, shape: Shape) -> Tiling:
    """The first tiling that explains the table's shape, or else the first, for an error to name."""
    fitting = (t for t in tilings if table and table.shape in t.table_shapes(shape))
    return next(fitting, tilings[0])


def join_fp8(parts: Parts, scales_ending: str, tilings: list[Tiling]) -> StoredTensor:
    shape = parts.codes_shape(FP8)
    tiling = first_that_fits(tilings, parts.find(scales_ending), shape)
    table = parts.take(scales_ending, (*FLOATS, "uint8"), *tiling.table_shapes(shape))
    is_e8m0 = table.dtype == "uint8"
    encoding = fp8_encoding(tiling, "bfloat16" if is_e8m0 else table.dtype, shape[-1])

    def read_rows(rows: range) -> QuantizedRows:
        codes, scales = read_span(parts.codes, rows, shape[-1]), tiling.read(table, shape, rows)
        return QuantizedRows(encoding, codes.view(np.uint8), _E8M0[scales] if is_e8m0 else scales)

    return parts.joined(shape, encoding, read_rows)


def fp4_shape(parts: Parts) -> Shape:
    *leading, pairs = parts.codes_shape("uint8")
    return (*leading, 2 * pairs)


def _read_fp4(parts: Parts, shape: Shape, rows: range) -> np.ndarray:
    return unpack_along_rows(read_span(parts.codes, rows, shape[-1] // 2), 4)


def join_mxfp4(parts: Parts, shape: Shape, scales_ending: str) -> StoredTensor:
    tiling = Tiling(1, MXFP4_GROUP)
    exponents = parts.take(scales_ending, ["uint8"], *tiling.table_shapes(shape))

    def read_rows(rows: range) -> QuantizedRows:
        scales = _HALVED_E8M0[tiling.read(exponents, shape, rows)]
        return QuantizedRows(MXFP4, _read_fp4(parts, shape, rows), scales)

    return parts.joined(shape, MXFP4, read_rows)


def join_nvfp4(
    parts: Parts, global_ending: str, as_factor: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> StoredTensor:
    """`as_factor` turns the stored global scale into what the weights are multiplied by."""
    shape, tiling = fp4_shape(parts), Tiling(1, NVFP4_GROUP)
    multipliers = parts.take("_scale", [FP8], *tiling.table_shapes(shape))
    global_scale = parts.take(global_ending, FLOATS, *PER_TENSOR.table_shapes(shape))
    encoding = nvfp4_encoding(shape[-1])

    def read_rows(rows: range) -> QuantizedRows:
        scales = as_factor(PER_TENSOR.read(global_scale, shape, rows).astype(np.float32)) / 2
        codes = _read_fp4(parts, shape, rows)
        return QuantizedRows(encoding, codes, scales, tiling.read(multipliers, shape, rows))

    return parts.joined(shape, encoding, read_rows)
