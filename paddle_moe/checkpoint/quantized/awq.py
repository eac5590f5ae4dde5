"""AWQ in its GEMM layout, as AutoAWQ saves it."""

from functools import partial

import numpy as np

from paddle_moe.checkpoint.quantized import transposed
from paddle_moe.checkpoint.quantized.parts import (
    Method,
    Parts,
    read_bits,
    read_group_size,
    unpack_across_rows,
)
from paddle_moe.checkpoint.stored import StoredTensor
from paddle_moe.config import Config

# A word's nibbles hold outputs 0, 2, 4, 6, 1, 3, 5 and 7.
_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)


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
    reader = transposed.CodeReader()

    def join(parts: Parts) -> StoredTensor:
        *stack, inputs, width = parts.codes_shape("int32")

        def read_codes(matrix: int, rows: range) -> np.ndarray:
            return unpack_across_rows(partial(reader.read, parts.codes, matrix), rows, _SHIFTS)

        shape = (*stack, width * len(_SHIFTS), inputs)
        return transposed.join(parts, shape, group, _SHIFTS, read_codes)

    return Method(transposed.encoding_of(bits, group), transposed.stem, join)
