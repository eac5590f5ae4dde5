"""What GPTQ and AWQ share: `qweight`, `qzeros` and `scales`, whose last axis is the outputs."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from paddle_moe.checkpoint.quantized.parts import (
    FLOATS,
    INTEGER_LEVELS,
    Parts,
    Shape,
    as_levels,
    ceil_div,
    read_in_sections,
    stem_before,
    unpack_across_rows,
)
from paddle_moe.checkpoint.stored import StoredTensor, as_matrix
from paddle_moe.ops.quantized_rows import Encoding, QuantizedRows

stem = partial(stem_before, "qweight")
_BAND_WORDS = 8 << 20


def encoding_of(bits: int, group: int, scale_dtype: str = "float16") -> Encoding:
    return Encoding(INTEGER_LEVELS[bits], group, scale_dtype, offsets="zero_points")


def _read_columns(tensor: StoredTensor, matrix: int, columns: range) -> np.ndarray:
    """Columns of one matrix of a stack, as rows."""
    height = tensor.shape[-2]
    view = replace(tensor, shape=as_matrix(tensor.shape)).transpose().select(columns)
    return view.select_columns(range(matrix * height, (matrix + 1) * height)).read()


class CodeReader:
    """Reads columns of `qweight` as rows. A piece needs only a few words of every stored row, so
    a band of many pieces is read at once. One reader serves a model, and keeps one band."""

    def __init__(self) -> None:
        self._read_band = lru_cache(maxsize=1)(_read_columns)

    def read(self, tensor: StoredTensor, matrix: int, columns: range) -> np.ndarray:
        height, width = tensor.shape[-2:]
        band_width = max(1, _BAND_WORDS // height)

        def read_in_band(index: int, own: range) -> np.ndarray:
            band = range(width)[index * band_width : (index + 1) * band_width]
            return self._read_band(tensor, matrix, band)[own.start : own.stop]

        return read_in_sections(columns, band_width, read_in_band)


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
    bits, groups = 32 // len(shifts), ceil_div(inputs, group)
    scales = parts.take("scales", FLOATS, (*stack, groups, outputs))
    zeros = parts.take("qzeros", ["int32"], (*stack, groups, ceil_div(outputs, len(shifts))))
    encoding = encoding_of(bits, min(group, inputs), scales.dtype)

    def read_zeros(matrix: int, rows: range) -> np.ndarray:
        def read_words(words: range) -> np.ndarray:
            return _read_columns(zeros, matrix, words).view(np.uint32) + np.uint32(subtracted)

        return unpack_across_rows(read_words, rows, shifts)

    def read_rows(rows: range) -> QuantizedRows:
        read = partial(read_in_sections, rows, outputs)
        return QuantizedRows(
            encoding,
            read(read_codes),
            read(partial(_read_columns, scales)),
            zero_points=as_levels(read(read_zeros), bits),
        )

    return parts.joined(shape, encoding, read_rows, read_groups)
