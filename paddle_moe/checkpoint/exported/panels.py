"""Undoes the CPU's packing, for a rank or a GPU that cannot use a stored matrix as it is.

csrc/cpu/kernels/panels.h describes the layouts. Each function takes panels [count, bytes], and
returns all their rows with any padding.
"""

from dataclasses import replace

import numpy as np

from paddle_moe.formats import FOUR_BIT_QUANT_TYPES, FP8_FORMATS, HADAMARD_QUANT_TYPES, QUANT_TYPES
from paddle_moe.ops.exact_formats import GROUPWISE, GroupwiseFormat, round_up
from paddle_moe.ops.hadamard import HADAMARD_SIZE, rotate
from paddle_moe.ops.quantized_rows import Encoding, QuantizedRows

PANEL_ROWS = 64
_UNIT = 32
_FP8_GROUPS = {name: size for size, name in FP8_FORMATS.items()}
_FP8_SCALE_FACTOR = 256
_INT4_ZERO_STEPS = 8


def encoding_of(format: str) -> Encoding | None:
    if format.startswith(GROUPWISE):
        return GroupwiseFormat.parse(format).encoding
    if format in _FP8_GROUPS:
        return Encoding("e4m3", _FP8_GROUPS[format], "float32")
    if format in QUANT_TYPES:
        return Encoding(range(256), _UNIT, "float32", quant_type=format)
    return None


def _rows(section: np.ndarray, dtype: str = "uint8", run: int = 1) -> np.ndarray:
    """Transposes a section in which each of the 64 rows has `run` values in turn."""
    # One wide element moves several times faster than its parts.
    runs = np.ascontiguousarray(section).view(f"u{run * np.dtype(dtype).itemsize}")
    by_row = runs.reshape(len(section), -1, PANEL_ROWS).transpose(0, 2, 1)
    return np.ascontiguousarray(by_row).reshape(len(section) * PANEL_ROWS, -1).view(dtype)


def _sections(panels: np.ndarray, *bytes_per_row: int) -> list[np.ndarray]:
    return np.hsplit(panels, PANEL_ROWS * np.cumsum(bytes_per_row))[:-1]


def _codes(units: np.ndarray, bits: int) -> np.ndarray:
    """Unpacks units [rows, count, bits, 4], as unpack_quad in csrc/common/weight_formats.h does."""
    if bits == 8:
        return units.reshape(len(units), -1)
    low = units[:, :, :4]
    quads = np.stack([low & 15, low >> 4], 3).reshape(*low.shape[:2], 8, 4)
    if high_bits := bits - 4:
        for quad in range(8):
            word, shift = divmod(quad * high_bits, 8)
            quads[:, :, quad] |= (units[:, :, 4 + word] >> shift & (2**high_bits - 1)) << 4
    return quads.reshape(len(units), -1)


def _groupwise(panels: np.ndarray, format: GroupwiseFormat, inputs: int) -> QuantizedRows:
    count, has_minimums = round_up(format.slots or inputs, _UNIT), format.offsets == "minimums"
    byte_fields = bool(format.multipliers) + bool(format.offsets)
    floats = -(-count // (format.block or format.group)) * (1 + has_minimums)
    float_bytes = floats * np.dtype(format.scales).itemsize
    group_bytes = -(-count // format.group) * byte_fields
    padding = group_bytes % 2  # the codes start at a multiple of 128 bytes
    code_bytes = count * format.bits // 8
    blocks, groups, _, units = _sections(panels, float_bytes, group_bytes, padding, code_bytes)
    scales, words = _rows(blocks, format.scales), _rows(units, run=4)
    codes = _codes(words.reshape(len(words), -1, format.bits, 4), format.bits)
    rows = QuantizedRows(format.encoding, codes, scales[:, :: 1 + has_minimums])
    if format.multipliers:
        dtype = "int8" if format.multipliers == "int8" else "float8_e4m3fn"
        rows = replace(rows, multipliers=_rows(groups, dtype)[:, ::byte_fields])
    if not format.offsets:
        return rows
    offsets = _rows(groups, "int8")[:, byte_fields - 1 :: byte_fields]
    if has_minimums:
        return replace(rows, minimums=scales[:, 1::2], minimum_multipliers=offsets)
    return replace(rows, zero_points=offsets)


def _own_format(panels: np.ndarray, encoding: Encoding, inputs: int) -> QuantizedRows:
    is_int4 = encoding.quant_type in FOUR_BIT_QUANT_TYPES
    is_rotated = encoding.quant_type in HADAMARD_QUANT_TYPES
    count = round_up(inputs, HADAMARD_SIZE if is_rotated else _UNIT if is_int4 else 4)
    if not is_int4:
        codes, scales = _sections(panels, count, 4)
        return QuantizedRows(
            encoding, _rows(codes, run=4 if is_rotated else 1), _rows(scales, "float32")
        )
    headers, slabs, scales = _sections(panels, 2 * count // _UNIT, count // 2, 4)
    fields = _rows(headers, "int8")
    units = _rows(slabs, run=4).reshape(len(fields), 4, -1, 4).transpose(0, 2, 1, 3)
    return QuantizedRows(
        encoding, _codes(units, 4), _rows(scales, "float32"), fields[:, ::2], fields[:, 1::2]
    )


def _fp8(panels: np.ndarray, encoding: Encoding) -> QuantizedRows:
    units = panels.reshape(len(panels), -1, PANEL_ROWS * (4 + encoding.group))
    scales, codes = (part.reshape(len(panels), -1) for part in np.split(units, [4 * PANEL_ROWS], 2))
    return QuantizedRows(encoding, _rows(codes), _rows(scales, "float32") / _FP8_SCALE_FACTOR)


def unpack(panels: np.ndarray, format: str, inputs: int) -> np.ndarray | QuantizedRows:
    if not (encoding := encoding_of(format)):
        return _rows(panels, format, run=2 if format == "bfloat16" else 1)
    if encoding.quant_type:
        return _own_format(panels, encoding, inputs)
    if format in _FP8_GROUPS:
        return _fp8(panels, encoding)
    return _groupwise(panels, GroupwiseFormat.parse(format), inputs)


def can_split(quant_type: str, columns: range, inputs: int) -> bool:
    """Whether these columns of a matrix in one of our own formats are such a matrix too."""
    if quant_type in HADAMARD_QUANT_TYPES:
        ends_whole = columns.stop == inputs or columns.stop % HADAMARD_SIZE == 0
        return columns.start % HADAMARD_SIZE == 0 and ends_whole
    return quant_type not in FOUR_BIT_QUANT_TYPES or columns.start % _UNIT == 0


def split(rows: QuantizedRows, columns: range) -> QuantizedRows:
    """Selects columns that `can_split` allows. A rotated row keeps its padding."""
    is_rotated = rows.encoding.quant_type in HADAMARD_QUANT_TYPES
    stop = round_up(columns.stop, HADAMARD_SIZE) if is_rotated else columns.stop
    rows = replace(rows, codes=rows.codes[:, columns.start : stop])
    if rows.multipliers is None or rows.zero_points is None:
        return rows
    groups = slice(columns.start // _UNIT, -(-stop // _UNIT))
    return replace(
        rows, multipliers=rows.multipliers[:, groups], zero_points=rows.zero_points[:, groups]
    )


def decode(rows: QuantizedRows) -> np.ndarray:
    """The float32 weights of rows in one of our own formats."""
    if rows.multipliers is None or rows.zero_points is None:
        values = rows.codes.view(np.int8) * rows.scales
    else:
        sqrt_steps, zeros = (
            f.astype(np.float32).repeat(_UNIT, 1) for f in (rows.multipliers, rows.zero_points)
        )
        values = (rows.codes - zeros / _INT4_ZERO_STEPS) * sqrt_steps**2 * rows.scales
    return rotate(values) if rows.encoding.quant_type in HADAMARD_QUANT_TYPES else values
