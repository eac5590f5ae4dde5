"""The one description of quantised weights, whichever tool made them. It needs no Paddle.

    weight = scale * multiplier * (level - zero_point) - minimum * minimum_multiplier

A code selects the level. Each *group* of columns has a multiplier, a zero point and a minimum
multiplier, of one byte each. Each *block*, which is one group or several, has a floating-point
scale and minimum. Only the codes and the scales are required.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

import ml_dtypes
import numpy as np

_E2M1_DOUBLED = np.array([0, 1, 2, 3, 4, 6, 8, 12])
_TABLES = {
    # FP4's values are doubled to make them integers, so an adapter halves the scales.
    "e2m1": np.concatenate([_E2M1_DOUBLED, -_E2M1_DOUBLED]),
    "iq4_nl": np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]),
    "e4m3": np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn),
}
_BY_ROW = ("codes", "scales", "multipliers", "zero_points", "minimums", "minimum_multipliers")
Levels = range | Literal["e2m1", "iq4_nl", "e4m3"]


def level_values(levels: Levels) -> np.ndarray:
    """The float32 value of each code."""
    return np.array(_TABLES[levels] if isinstance(levels, str) else levels, np.float32)


def run_alignment(indices: np.ndarray) -> int:
    """The greatest common divisor of the positions where the index changes, or 0 if none does."""
    return int(np.gcd.reduce(np.flatnonzero(np.diff(indices)) + 1))


@dataclass(frozen=True)
class Encoding:
    """What is known of a quantised tensor before it is read."""

    levels: Levels
    """The values of the codes 0, 1, 2 and so on: consecutive integers, or a table's name."""
    group: int
    scale_dtype: str
    """The narrowest of float16, bfloat16 and float32 that holds every scale and minimum."""
    groups_per_block: int = 1
    multipliers: Literal["int8", "e4m3"] | None = None
    offsets: Literal["zero_points", "minimums"] | None = None
    rows_per_scale: int = 1
    """How many consecutive rows have the same scales, as in block-scaled FP8."""
    quant_type: str | None = None
    """Set for the raw fields of one of our own formats, which only that format can decode."""


@dataclass(frozen=True)
class QuantizedRows:
    encoding: Encoding
    codes: np.ndarray
    """uint8 [rows, columns], one code in each byte."""
    scales: np.ndarray
    """[rows, blocks], in any floating-point type."""
    multipliers: np.ndarray | None = None
    """[rows, groups], in int8 or float8_e4m3fn."""
    zero_points: np.ndarray | None = None
    """int8 [rows, groups]."""
    minimums: np.ndarray | None = None
    """[rows, blocks], in any floating-point type."""
    minimum_multipliers: np.ndarray | None = None
    """int8 [rows, groups]. They are required with `minimums`."""
    given_groups: np.ndarray | None = None
    """Each column's group, if that is not its index divided by the group size, as in act-order."""

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: np.ndarray | slice) -> "QuantizedRows":
        arrays = {name: getattr(self, name) for name in _BY_ROW}
        return replace(self, **{name: a[rows] for name, a in arrays.items() if a is not None})

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes

    @property
    def column_groups(self) -> np.ndarray:
        if self.given_groups is not None:
            return self.given_groups
        return np.arange(self.codes.shape[1]) // self.encoding.group

    def select_columns(self, columns: range) -> "QuantizedRows":
        kept = slice(columns.start, columns.stop)
        return replace(self, codes=self.codes[:, kept], given_groups=self.column_groups[kept])

    def has_finite_scales(self) -> bool:
        arrays = self.scales, self.multipliers, self.minimums
        return all(np.isfinite(array).all() for array in arrays if array is not None)

    def dequantize(self) -> np.ndarray:
        # Broadcasting over runs of columns is several times faster than indexing each column.
        run = math.gcd(run_alignment(self.column_groups), self.codes.shape[1])
        groups = self.column_groups[::run]
        blocks = groups // self.encoding.groups_per_block

        def by_run(array: np.ndarray, index: np.ndarray) -> np.ndarray:
            return array.astype(np.float32).take(index, axis=1)[:, :, None]

        values = level_values(self.encoding.levels).take(self.codes).reshape(len(self), -1, run)
        scales = by_run(self.scales, blocks)
        if self.multipliers is not None:
            scales *= by_run(self.multipliers, groups)
        if self.zero_points is not None:
            values -= by_run(self.zero_points, groups)
        values *= scales
        if self.minimums is not None and self.minimum_multipliers is not None:
            values -= by_run(self.minimums, blocks) * by_run(self.minimum_multipliers, groups)
        return values.reshape(self.codes.shape)
