"""The quantised formats of weights, activations and KV caches."""

import math

import numpy as np

from paddle_moe.ops.reference.cases import Check, case
from paddle_moe.ops.reference.numerics import Array, as_float64


def hadamard_rotation(rows: Array, block: int = 64) -> Array:
    """Multiplies each `block` channels by the orthogonal Hadamard matrix, its own inverse."""
    matrix: Array = np.ones((1, 1))
    while len(matrix) < block:
        matrix = np.kron(matrix, [[1, 1], [1, -1]])
    return (as_float64(rows).reshape(-1, block) @ matrix / math.sqrt(block)).reshape(rows.shape)


def _int4_fields_on_cpu(data: Array, outputs: int, groups: int) -> tuple[Array, ...]:
    """A panel of 64 rows has its group headers, then four slabs of codes, then its row scales."""
    panels = data[: -(-outputs // 64) * 64 * (18 * groups + 4)].reshape(-1, 64 * (18 * groups + 4))
    headers, slabs, scales = np.hsplit(panels, [64 * 2 * groups, 64 * 18 * groups])
    # A slab has four bytes for each row of a group: four inputs in their low nibbles, and the next
    # four in their high nibbles.
    quads = slabs.reshape(-1, 4, groups, 64, 4).transpose(0, 3, 2, 1, 4)
    codes = np.concatenate([quads & 15, quads >> 4], axis=-1)
    return codes, headers.reshape(-1, groups, 2, 64).transpose(0, 3, 1, 2), scales


def _int4_fields_on_gpu(data: Array, outputs: int, groups: int) -> tuple[Array, ...]:
    """A row has its codes, low nibble first, then its scale, then its group headers."""
    row_bytes = -(-(18 * groups + 4) // 16) * 16
    rows = data[: outputs * row_bytes].reshape(outputs, row_bytes)
    pairs, scales, headers, _ = np.hsplit(rows, np.cumsum([16 * groups, 4, 2 * groups]))
    return np.stack([pairs & 15, pairs >> 4], axis=-1), headers, scales


def unpack_int4(data: Array, shape: tuple[int, int], format: str, on_gpu: bool) -> Array:
    """Decodes the bytes of one packed 4-bit matrix. An a8w4 matrix stays padded and rotated.

    Each group of 32 inputs has a header of two int8: the square root of its step, and its zero
    point in eighths of a step.
    """
    outputs, inputs = shape[0], shape[1] + (-shape[1] % 64 if format == "a8w4" else 0)
    groups, read = -(-inputs // 32), _int4_fields_on_gpu if on_gpu else _int4_fields_on_cpu
    codes, headers, scales = map(np.ascontiguousarray, read(data.ravel(), outputs, groups))
    sqrt_step, zero = np.split(as_float64(headers.view(np.int8)).reshape(-1, groups, 2), 2, axis=-1)
    values = (codes.reshape(-1, groups, 32) - zero / 8) * sqrt_step**2
    return (values.reshape(-1, 32 * groups) * scales.view("f4").reshape(-1, 1))[:outputs, :inputs]


def _fp8_magnitudes(format: str) -> Array:
    """The values of the codes 0 to 127."""
    bits, bias = {"e4m3": (3, 7), "e5m2": (2, 15)}[format]
    exponents, mantissas = np.divmod(np.arange(128), 2**bits)
    magnitudes = ((exponents > 0) + mantissas / 2**bits) * 2.0 ** (np.maximum(exponents, 1) - bias)
    special = [np.nan] if format == "e4m3" else [np.inf, np.nan, np.nan, np.nan]
    return np.concatenate([magnitudes[: -len(special)], special])


def _nearest_fp8(x: Array, format: str) -> Array:
    magnitudes = _fp8_magnitudes(format)
    magnitudes = magnitudes[np.isfinite(magnitudes)]
    # Between two codes this is linear, so rounding it breaks a tie towards the even one.
    codes = np.rint(np.interp(np.abs(x), magnitudes, np.arange(len(magnitudes))))
    codes = np.where(np.isnan(x), 0x7F if format == "e4m3" else 0x7E, codes)
    return (codes + 128 * np.signbit(x)).astype(np.uint8)


def quantize_fp8(
    x: Array, scales: Array | None = None, format: str = "e4m3"
) -> tuple[Array, Array]:
    """This works in float32, not float64, because the quotient's last bit can decide a code."""
    x, max_value = x.astype(np.float32), np.float32(448 if format == "e4m3" else 57344)
    if scales is None:
        abs_max = np.where(np.isfinite(x), np.abs(x), 0).max(-1)
        scales = np.where(abs_max > 1e-30, abs_max / max_value, 1).astype(np.float32)
    return _nearest_fp8(as_float64(x / scales[..., None]), format), scales


def dequantize_fp8(codes: Array, scales: Array, format: str = "e4m3") -> Array:
    return np.where(codes < 128, 1, -1) * _fp8_magnitudes(format)[codes % 128] * scales[..., None]


@case("FP8")
def _check_fp8(check: Check) -> None:
    for format, width in (("e4m3", 264), ("e5m2", 37)):
        codes, scales = check(quantize_fp8, check.normal(9, width), None, format)
        check(dequantize_fp8, codes, scales, format)


def as_cached(heads: Array, dtype: str, hadamard_size: int = 1) -> Array:
    """Rounds heads [..., head_dim] as an int8 or a uint8 (E4M3) cache does.

    `hadamard_size` is the size of the Hadamard matrix that the cache applies first.
    """
    rotated = hadamard_rotation(heads, hadamard_size)
    scales = np.abs(rotated).max(-1, keepdims=True) / (127 if dtype == "int8" else 448)
    codes = rotated / np.where(scales > 0, scales, 1)
    codes = (
        np.rint(codes)
        if dtype == "int8"
        else dequantize_fp8(_nearest_fp8(codes, "e4m3"), np.ones(()))
    )
    return hadamard_rotation(codes * scales, hadamard_size)
