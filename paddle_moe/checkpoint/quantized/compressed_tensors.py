"""compressed-tensors, as llm-compressor saves it.

A config group's targets can be PyTorch classes, so a weight's scheme is found from its tensors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from paddle_moe.checkpoint.quantized import scaled
from paddle_moe.checkpoint.quantized.parts import (
    FLOATS,
    INTEGER_LEVELS,
    WHOLE,
    Method,
    Parts,
    Shape,
    as_levels,
    ceil_div,
    read_bits,
    read_block_size,
    read_group_size,
    read_in_sections,
    read_span,
    read_whole,
    refuse,
    stem_before,
    take_groups,
    unpack_across_rows,
    unpack_along_rows,
)
from paddle_moe.checkpoint.quantized.scaled import FP8, Tiling
from paddle_moe.checkpoint.stored import StoredTensor
from paddle_moe.config import Config
from paddle_moe.ops.quantized_rows import Encoding, QuantizedRows

_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
)
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")
# Transforms at these locations are already multiplied into the weights.
_FUSED_LOCATIONS = ("weight_input", "weight_output")


@dataclass(frozen=True)
class _Scheme:
    is_float: bool
    bits: int
    tiling: Tiling
    symmetric: bool
    act_order: bool

    def encoding(self, scale_dtype: str = "bfloat16", inputs: int = WHOLE) -> Encoding:
        if not self.is_float:
            group, levels = min(self.tiling.columns, inputs), INTEGER_LEVELS[self.bits]
            return Encoding(
                levels, group, scale_dtype, offsets=None if self.symmetric else "zero_points"
            )
        if self.bits == 8:
            return scaled.fp8_encoding(self.tiling)
        is_mxfp4 = self.tiling.columns == scaled.MXFP4_GROUP
        return scaled.MXFP4 if is_mxfp4 else scaled.nvfp4_encoding()


def _read_scheme(weights: Config) -> _Scheme:
    is_float = weights.choice("type", ("int", "float"), "int") == "float"
    bits, group = read_bits(weights, "num_bits"), read_group_size(weights, "group_size")
    strategy = weights.choice(
        "strategy", _STRATEGIES, "group" if "group_size" in weights else "tensor"
    )
    tiling = scaled.PER_TENSOR if strategy == "tensor" else Tiling(1, group)
    if strategy == "block":
        tiling = Tiling(*read_block_size(weights, "block_structure"))
    act_order = weights.get("actorder") in (True, "group", "dynamic")
    if is_float:
        weights.require("symmetric", True)
        if act_order:
            raise weights.refuse("actorder", "by group is supported for integers only")
        if bits == 4 and group not in (scaled.NVFP4_GROUP, scaled.MXFP4_GROUP):
            raise weights.refuse("group_size", "must be 16 or 32 for FP4")
    return _Scheme(is_float, bits, tiling, weights.flag("symmetric", True), act_order)


def _refuse_what_changes_the_model(settings: Config) -> None:
    settings.section("sparsity_config").require("format", "dense")
    if settings.get("moe_sparsity_config"):
        raise settings.refuse("moe_sparsity_config", "is not supported")
    transforms = settings.section("transform_config").section("config_groups")
    for name, _ in transforms.items():
        for use in transforms.section(name).sequence("apply"):
            Config(use, f"{transforms.origin}: {name}").choice("location", _FUSED_LOCATIONS)


def _find_scheme(parts: Parts, schemes: list[_Scheme], shape: Shape) -> _Scheme:
    """The scheme that best explains the scales' shape and the tensors that are there."""
    if not schemes:
        raise refuse(parts.codes, "fits none of the config_groups of config.json")
    scales = parts.find("_scale")

    def fit(scheme: _Scheme) -> tuple[bool, ...]:
        return (
            scales is not None and scales.shape in scheme.tiling.table_shapes(shape),
            scheme.symmetric != bool(parts.find("_zero_point")),
            scheme.act_order == bool(parts.find("_g_idx")),
            shape[-1] % scheme.tiling.columns == 0,
        )

    return max(schemes, key=fit) if len(schemes) > 1 else schemes[0]


def _take_zero_points(parts: Parts, scheme: _Scheme, shape: Shape) -> Callable[[range], np.ndarray]:
    table = parts.take("_zero_point", ("int32", "int8"))
    if table.dtype == "int8":
        parts.take("_zero_point", ["int8"], *scheme.tiling.table_shapes(shape))
        return partial(scheme.tiling.read, table, shape)
    *stack, outputs, inputs = shape
    shifts = range(0, 32, scheme.bits)
    height, groups = ceil_div(outputs, len(shifts)), ceil_div(inputs, scheme.tiling.columns)
    table.expect_shape((*stack, height, groups))

    def read_codes(matrix: int, rows: range) -> np.ndarray:
        def read_words(words: range) -> np.ndarray:
            first = matrix * height
            return read_span(table, range(first + words.start, first + words.stop), groups)

        return unpack_across_rows(read_words, rows, shifts)

    return lambda rows: as_levels(read_in_sections(rows, outputs, read_codes), scheme.bits)


def _join_integers(
    parts: Parts, scheme: _Scheme, shape: Shape, read_codes: Callable[[range], np.ndarray]
) -> StoredTensor:
    scales = parts.take("_scale", FLOATS, *scheme.tiling.table_shapes(shape))
    encoding, read_groups = scheme.encoding(scales.dtype, shape[-1]), None
    read_zero_points = None if scheme.symmetric else _take_zero_points(parts, scheme, shape)
    if scheme.act_order or parts.find("_g_idx"):
        read_groups = take_groups(parts, "_g_idx", shape, encoding.group)

    def read_rows(rows: range) -> QuantizedRows:
        return QuantizedRows(
            encoding,
            read_codes(rows),
            scheme.tiling.read(scales, shape, rows),
            zero_points=read_zero_points(rows) if read_zero_points else None,
        )

    return parts.joined(shape, encoding, read_rows, read_groups)


def _join_packed(parts: Parts, schemes: list[_Scheme]) -> StoredTensor:
    *leading, words = parts.codes_shape("int32")
    stated = parts.take("_shape", ("int64", "int32"), (len(leading) + 1,))
    shape = tuple(read_whole(stated).tolist())
    fitting = [
        s for s in schemes if (*shape[:-1], ceil_div(shape[-1] * s.bits, 32)) == (*leading, words)
    ]
    if schemes and not fitting:
        raise refuse(parts.codes, f"has shape {[*leading, words]}, but {stated.name} is {[*shape]}")
    scheme = _find_scheme(parts, fitting, shape)

    def read_codes(rows: range) -> np.ndarray:
        return unpack_along_rows(read_span(parts.codes, rows, words), scheme.bits)[:, : shape[-1]]

    return _join_integers(parts, scheme, shape, read_codes)


def _join_bytes(parts: Parts, schemes: list[_Scheme]) -> StoredTensor:
    """Integers that take a byte each are read as 8 bits, even if they use fewer."""
    shape = parts.codes_shape("int8")

    def read_codes(rows: range) -> np.ndarray:
        return read_span(parts.codes, rows, shape[-1]).view(np.uint8) ^ np.uint8(0x80)

    scheme = replace(_find_scheme(parts, schemes, shape), bits=8)
    return _join_integers(parts, scheme, shape, read_codes)


def _reciprocal(divisors: np.ndarray) -> np.ndarray:
    """It is not finite for a divisor that is zero or not finite."""
    with np.errstate(divide="ignore", over="ignore"):
        return np.where(np.isfinite(divisors), 1 / divisors, divisors)


def _join(schemes: list[_Scheme], parts: Parts) -> StoredTensor:
    parts.ignore("_zero_point")  # early versions saved zeros for symmetric weights
    if (dtype := parts.codes.dtype) == FP8:
        fp8 = [scheme for scheme in schemes if scheme.is_float and scheme.bits == 8]
        tiling = _find_scheme(parts, fp8, parts.codes_shape(FP8)).tiling
        return scaled.join_fp8(parts, "_scale", [tiling])
    if dtype == "uint8":
        fp4 = [scheme for scheme in schemes if scheme.is_float and scheme.bits == 4]
        shape = scaled.fp4_shape(parts)
        if _find_scheme(parts, fp4, shape).tiling.columns == scaled.MXFP4_GROUP:
            return scaled.join_mxfp4(parts, shape, "_scale")
        return scaled.join_nvfp4(parts, "_global_scale", _reciprocal)
    integers = [scheme for scheme in schemes if not scheme.is_float]
    return (_join_bytes if dtype == "int8" else _join_packed)(parts, integers)


def _stem(tensor: StoredTensor) -> str | None:
    is_codes = tensor.dtype in (FP8, "int8") and not tensor.name.endswith(("_scale", "_zero_point"))
    return stem_before("_packed", tensor) or (tensor.name if is_codes else None)


def read(settings: Config) -> Method | None:
    _refuse_what_changes_the_model(settings)
    listed = settings.section("config_groups")
    groups = [listed.section(name) for name, _ in listed.items()]
    groups = [group for group in groups if "weights" in group]
    if not groups:  # only activations or the KV cache are quantised
        return None
    for owner in (settings, *groups):
        owner.choice("format", _FORMATS, _FORMATS[0])
    schemes = list(dict.fromkeys(_read_scheme(group.section("weights")) for group in groups))
    # The narrowest is taken, so that no model which would fit is refused.
    narrowest = min(schemes, key=lambda scheme: scheme.bits)
    return Method(narrowest.encoding(), _stem, partial(_join, schemes))
