"""AWQ in its GEMM layout, as AutoAWQ saves it."""

from functools import lru_cache, partial

import numpy as np

from paddle_moe.checkpoint.quantized import transposed
from paddle_moe.checkpoint.quantized.parts import (
    Method,
    Parts,
    read_bits,
    read_by_matrix,
    read_group_size,
    unpack_across_rows,
)
from paddle_moe.checkpoint.stored import StoredTensor
from paddle_moe.config import Config

# A word's nibbles hold outputs 0, 2, 4, 6, 1, 3, 5 and 7.
_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)
# A piece needs only a few words of every stored row, so a band of many pieces is read at once.
_BAND_WORDS = 8 << 20


def read(settings: Config) -> Method:
    for key in ("version", "format", "checkpoint_format"):
        if str(settings.get(key, "gemm")).lower() != "gemm":
            raise settings.refuse(key, f"{settings.get(key)!r} is not supported (supported: gemm)")
    if settings.get("backend") == "llm-awq":
        raise settings.refuse("backend", "'llm-awq' is not supported")
    settings = settings.with_defaults(
        bits=settings.get("w_bit", 4), group_size=settings.get("q_group_size", 128)
    )
    bits, group = read_bits(settings, "bits", [4]), read_group_size(settings, "group_size")
    read_last_band = lru_cache(maxsize=1)(transposed.read_columns)

    def join(parts: Parts) -> StoredTensor:
        *stack, inputs, width = parts.codes_shape("int32")
        band_width = max(1, _BAND_WORDS // inputs)

        def read_in_band(matrix: int, band: int, words: range) -> np.ndarray:
            columns = range(width)[band * band_width : (band + 1) * band_width]
            return read_last_band(parts.codes, matrix, columns)[words.start : words.stop]

        def read_codes(matrix: int, rows: range) -> np.ndarray:
            def read_words(words: range) -> np.ndarray:
                return read_by_matrix(words, band_width, partial(read_in_band, matrix))

            return unpack_across_rows(read_words, rows, _SHIFTS)

        shape = (*stack, width * len(_SHIFTS), inputs)
        return transposed.join(parts, shape, group, _SHIFTS, read_codes)

    return Method(transposed.encoding_of(bits, group), transposed.stem, join)
