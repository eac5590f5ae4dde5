"""GPTQ, as AutoGPTQ, GPTQModel and Optimum save it."""

import numpy as np

from paddle_moe.checkpoint.quantized import transposed
from paddle_moe.checkpoint.quantized.parts import (
    Method,
    Parts,
    ceil_div,
    read_bits,
    read_group_size,
    take_groups,
    unpack_along_rows,
)
from paddle_moe.checkpoint.stored import StoredTensor
from paddle_moe.config import Config

_VERSION_1, _VERSION_2 = "gptq", "gptq_v2"
# Version 1 stores each zero point less one. GPTQModel subtracts from whole words, so a zero point
# of 0 borrows from its neighbour, and only adding to whole words undoes that.
_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


def _read_schemes(settings: Config) -> list[tuple[int, int]]:
    """The model's bits and group size, and then those that `dynamic` gives to some modules."""
    dynamic = settings.section("dynamic")
    usual = {key: settings.get(key) for key in ("bits", "group_size")}
    overrides = [
        dynamic.section(pattern).with_defaults(**usual)
        for pattern, _ in dynamic.items()
        if not pattern.startswith("-:")  # these modules are not quantised
    ]
    schemes = [
        (read_bits(scheme, "bits"), read_group_size(scheme, "group_size"))
        for scheme in (settings, *overrides)
    ]
    return list(dict.fromkeys(schemes))


def _find_scheme(parts: Parts, schemes: list[tuple[int, int]]) -> tuple[int, int]:
    """The scheme that explains the shape of `qzeros`, preferring one with only whole groups."""
    (*stack, words, outputs), zeros = parts.codes.shape, parts.find("qzeros")
    fitting = []
    for bits, group in schemes:
        inputs = words * 32 // bits
        if zeros and zeros.shape == (*stack, ceil_div(inputs, group), ceil_div(outputs * bits, 32)):
            if inputs % group == 0:
                return bits, group
            fitting.append((bits, group))
    return (fitting or schemes)[0]


def read(settings: Config) -> Method:
    versions = (_VERSION_1, _VERSION_2)
    version = settings.choice("format", versions, _VERSION_1)
    version = settings.choice("checkpoint_format", versions, version)
    settings.require("is_marlin_format", False)
    settings.require("pack_dtype", "int32")
    settings.require("rotation")
    schemes, reader = _read_schemes(settings), transposed.CodeReader()
    needs_order = settings.flag("desc_act") and not settings.flag("static_groups")

    def join(parts: Parts) -> StoredTensor:
        *stack, words, outputs = parts.codes_shape("int32")
        bits, group = _find_scheme(parts, schemes)
        inputs = words * 32 // bits
        shape, read_groups = (*stack, outputs, inputs), None
        if parts.find("g_idx") or (needs_order and group < inputs):
            read_groups = take_groups(parts, "g_idx", shape, group)

        def read_codes(matrix: int, rows: range) -> np.ndarray:
            return unpack_along_rows(reader.read(parts.codes, matrix, rows), bits)

        subtracted = _ONE_IN_EACH_FIELD[bits] if version == _VERSION_1 else 0
        shifts = range(0, 32, bits)
        return transposed.join(parts, shape, group, shifts, read_codes, subtracted, read_groups)

    return Method(transposed.encoding_of(*schemes[0]), transposed.stem, join)
