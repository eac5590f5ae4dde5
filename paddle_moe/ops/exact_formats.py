"""Chooses the packed format that holds quantised rows exactly, and arranges the rows for it."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from paddle_moe.formats import FP8_FORMATS
from paddle_moe.ops.quantized_rows import (
    Encoding,
    Levels,
    QuantizedRows,
    level_values,
    run_alignment,
)

GROUPWISE = "groupwise"
# The kernels need groups of a multiple of this many codes, and are faster with twice as many.
_MIN_GROUP = 16
# Halving the number of groups saves about as much as this much padding costs.
_WIDE_GROUP_GAIN = 1.15
_CODE_BITS = (4, 5, 6, 8)
# Past this many slots for each input, padding the groups would save little over floats.
_MAX_PADDING = 3


@dataclass(frozen=True)
class GroupwiseFormat:
    """The parameters in a groupwise format's name. csrc/kernels.h describes them."""

    codes: str
    group: int
    scales: str = "float32"
    bias: int = 0
    block: int = 0
    multipliers: Any = None
    offsets: Any = None
    slots: int = 0
    activations: str = "float"

    def __str__(self) -> str:
        return f"{GROUPWISE}:" + ",".join(f"{k}={v}" for k, v in vars(self).items() if v)

    @staticmethod
    @cache
    def parse(name: str) -> "GroupwiseFormat":
        pairs = (parameter.split("=") for parameter in name.partition(":")[2].split(","))
        values: dict[str, Any] = {key: int(v) if v.isdecimal() else v for key, v in pairs}
        return GroupwiseFormat(**values)

    @property
    def bits(self) -> int:
        return int(self.codes[4:]) if self.codes.startswith("uint") else 4

    @property
    def encoding(self) -> Encoding:
        is_integer = self.codes.startswith("uint")
        levels: Any = range(-self.bias, (1 << self.bits) - self.bias) if is_integer else self.codes
        per_block = self.block // self.group or 1
        return Encoding(levels, self.group, self.scales, per_block, self.multipliers, self.offsets)


class QuantizedPart(NamedTuple):
    """A summary of one of the quantised tensors, or shards, that a matrix is made of."""

    encoding: Encoding
    group: int
    """The `run_alignment` of the columns' groups."""
    block: int
    group_sizes: tuple[int, ...] = ()
    """Only for a part whose columns have to be reordered, as is `order`."""
    order: tuple[int, int] | None = None
    """Which matrix of a stack the part belongs to, and a hash of its columns' groups."""

    @classmethod
    def of(cls, encoding: Encoding, column_groups: np.ndarray, matrix: int = 0) -> "QuantizedPart":
        group = run_alignment(column_groups)
        block = run_alignment(column_groups // encoding.groups_per_block)
        if group % _MIN_GROUP == 0:
            return cls(encoding, group, block)
        sizes = np.unique(column_groups, return_counts=True)[1].tolist()
        order = matrix, hash(column_groups.astype(np.int32).tobytes())
        return cls(encoding, group, block, tuple(sizes), order)


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _common_codes(all_levels: set[Levels]) -> tuple[str, int] | None:
    """The narrowest type of code, and its bias, that has all these levels."""
    if len(all_levels) == 1 and isinstance(table := next(iter(all_levels)), str):
        return table, 0
    values = np.concatenate([[0], *map(level_values, all_levels)])
    bits = next((bits for bits in _CODE_BITS if np.ptp(values) < 1 << bits), None)
    return (f"uint{bits}", int(-values.min())) if bits else None


def _group_layout(parts: Collection[QuantizedPart], inputs: int) -> tuple[int, int, int] | None:
    """The group, the block and the slots. Columns are sorted by group if they have to be."""
    if not (orders := {part.order for part in parts if part.order}):
        group = math.gcd(*(part.group for part in parts)) or round_up(inputs, 2 * _MIN_GROUP)
        return group, math.gcd(*(part.block for part in parts)) or round_up(inputs, group), 0
    has_one_order_each = len(dict(orders)) == len(orders)
    if not has_one_order_each or not all(part.order for part in parts):
        return None

    def slots_for(group: int) -> int:
        return max(sum(round_up(size, group) for size in part.group_sizes) for part in parts)

    group = math.gcd(*(size for part in parts for size in part.group_sizes))
    if group % _MIN_GROUP:
        pads_little = slots_for(2 * _MIN_GROUP) <= _WIDE_GROUP_GAIN * slots_for(_MIN_GROUP)
        group = 2 * _MIN_GROUP if pads_little else _MIN_GROUP
    slots = slots_for(group)
    return (group, group, slots) if slots <= _MAX_PADDING * inputs else None


def exact_format(parts: Collection[QuantizedPart], inputs: int, activations: str) -> str | None:
    """The smallest packed format that holds all the parts exactly, if there is one."""

    def distinct(field: str) -> set[Any]:
        return {getattr(part.encoding, field) for part in parts}

    if quant_types := distinct("quant_type") - {None}:
        return quant_types.pop()
    if "e4m3" in distinct("levels"):
        fits = (
            name for size, name in FP8_FORMATS.items() if not any(p.group % size for p in parts)
        )
        return next(fits, None) if distinct("levels") == {"e4m3"} else None
    multipliers, offsets = distinct("multipliers") - {None}, distinct("offsets") - {None}
    scales = dtypes.pop() if len(dtypes := distinct("scale_dtype")) == 1 else "float32"
    codes, layout = _common_codes(distinct("levels")), _group_layout(parts, inputs)
    is_mixed = len(multipliers) > 1 or len(offsets) > 1
    if not codes or not layout or is_mixed or ("minimums" in offsets and scales == "float32"):
        return None
    (code_type, bias), (group, block, slots) = codes, layout
    extras = next(iter(multipliers), None), next(iter(offsets), None)
    return str(GroupwiseFormat(code_type, group, scales, bias, block, *extras, slots, activations))


def _slot_order(column_groups: np.ndarray, format: GroupwiseFormat) -> np.ndarray:
    """Each slot's column. Every group starts at a multiple of the format's, and -1 pads it."""
    sizes = np.unique(column_groups, return_counts=True)[1]
    padding = -sizes % format.group
    slots = np.arange(len(column_groups)) + np.repeat(np.cumsum(padding) - padding, sizes)
    order = np.full(format.slots, -1, np.int32)
    order[slots] = np.argsort(column_groups, kind="stable")
    return order


def _interleaved(fields: list[np.ndarray], dtype: type) -> np.ndarray:
    return np.stack(fields, -1, dtype=dtype, casting="unsafe").reshape(len(fields[0]), -1)


def _groupwise_arguments(rows: QuantizedRows, format: GroupwiseFormat) -> dict[str, np.ndarray]:
    target, codes, groups, arguments = format.encoding, rows.codes, rows.column_groups, {}
    if format.slots:
        order = arguments["order"] = _slot_order(groups, format)
        codes, groups = codes.take(order, axis=1), groups[order]
    if (levels := rows.encoding.levels) != target.levels:
        if isinstance(levels, range):
            codes = codes + np.uint8(levels.start + format.bias)
        else:
            codes = (level_values(levels) + format.bias).astype(np.uint8)[codes]
    groups = groups[:: format.group]
    blocks = groups[:: target.groups_per_block] // rows.encoding.groups_per_block

    def pick(array: np.ndarray | None, index: np.ndarray, default: Any = 0) -> np.ndarray:
        return np.full((len(rows), len(index)), default) if array is None else array[:, index]

    floats, group_bytes = [pick(rows.scales, blocks)], []
    if target.multipliers:
        one = np.ones((), "int8" if target.multipliers == "int8" else "float8_e4m3fn")
        group_bytes.append(pick(rows.multipliers, groups, one).view(np.int8))
    if target.offsets == "minimums":
        floats.append(pick(rows.minimums, blocks))
        group_bytes.append(pick(rows.minimum_multipliers, groups))
    elif target.offsets:
        group_bytes.append(pick(rows.zero_points, groups))
    if group_bytes:
        arguments["group_bytes"] = _interleaved(group_bytes, np.uint8)
    return arguments | {"rows": codes, "scales": _interleaved(floats, np.float32)}


def pack_arguments(rows: QuantizedRows, format: str) -> dict[str, np.ndarray] | None:
    """The arrays for `PackedWeight.write_rows`, or None if the format takes floats instead.

    The format must be a float type, a quant_type, or the choice of `exact_format` for these rows.
    """
    if format.startswith(GROUPWISE):
        return _groupwise_arguments(rows, GroupwiseFormat.parse(format))
    for size, name in FP8_FORMATS.items():
        if format == name:
            scales = rows.scales[:, rows.column_groups[::size]]
            return {"rows": rows.codes, "scales": scales.astype(np.float32)}
    if format != rows.encoding.quant_type:
        return None
    arguments = {"rows": rows.codes, "scales": rows.scales}
    if rows.multipliers is not None and rows.zero_points is not None:
        arguments["group_bytes"] = _interleaved([rows.multipliers, rows.zero_points], np.uint8)
    return arguments
