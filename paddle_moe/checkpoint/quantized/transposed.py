"""What GPTQ and AWQ share: `qweight`, `qzeros` and `scales`, whose last axis is the outputs."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import numpy as np

from paddle_moe.checkpoint.quantized.parts import (
    FLOATS,
    INTEGER_LEVELS,
    Parts,
    Shape,
    as_levels,
    parts_of,
    read_by_matrix,
    stem_before,
    unpack_across_rows,
)
from paddle_moe.checkpoint.stored import StoredTensor, as_matrix
from paddle_moe.ops.quantized_rows import Encoding, QuantizedRows

stem = partial(stem_before, "qweight")


def encoding_of(bits: int, group: int, scale_dtype: str = "float16") -> Encoding:
    return Encoding(INTEGER_LEVELS[bits], group, scale_dtype, offsets="zero_points")


def read_columns(tensor: StoredTensor, matrix: int, columns: range) -> np.ndarray:
    """Columns of one matrix of a stack, as rows."""
    height = tensor.shape[-2]
    view = replace(tensor, shape=as_matrix(tensor.shape)).transpose().select(columns)
    return view.select_columns(range(matrix * height, (matrix + 1) * height)).read()


def join(
    parts: Parts,
    shape: Shape,
    group: int,
    shifts: Collection[int],
    read_codes: Callable[[int, range], np.ndarray],
    subtracted: int = 0,
    read_groups: Callable[[], np.ndarray] | None = None,
) -> StoredTensor:
    """`shifts` places consecutive outputs in a word of `qzeros`, and `subtracted` was taken from
    each such word. `read_codes` reads rows of one matrix."""
    *stack, outputs, inputs = shape
    bits, groups = 32 // len(shifts), parts_of(inputs, group)
    scales = parts.take("scales", FLOATS, (*stack, groups, outputs))
    zeros = parts.take("qzeros", ["int32"], (*stack, groups, parts_of(outputs, len(shifts))))
    encoding = encoding_of(bits, min(group, inputs), scales.dtype)

    def read_zeros(matrix: int, rows: range) -> np.ndarray:
        def read_words(words: range) -> np.ndarray:
            return read_columns(zeros, matrix, words).view(np.uint32) + np.uint32(subtracted)

        return unpack_across_rows(read_words, rows, shifts)

    def read_rows(rows: range) -> QuantizedRows:
        read = partial(read_by_matrix, rows, outputs)
        return QuantizedRows(
            encoding,
            read(read_codes),
            read(partial(read_columns, scales)),
            zero_points=as_levels(read(read_zeros), bits),
        )

    return parts.joined(shape, encoding, read_rows, read_groups)
