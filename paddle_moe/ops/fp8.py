"""8-bit floats. Codes are uint8, and `format` is e4m3 (with no infinity) or e5m2."""

import numbers

from paddle_moe.ops.native import call, paddle

__all__ = ["dequantize_fp8", "quantize_fp8"]


def _per_row(scales: paddle.Tensor | float | None, rows: paddle.Tensor) -> paddle.Tensor | None:
    if not isinstance(scales, numbers.Real):
        return scales
    place = rows.place if paddle.in_dynamic_mode() else None
    return paddle.full(rows.shape[:-1], scales, "float32", device=place)


def quantize_fp8(
    x: paddle.Tensor, scales: paddle.Tensor | float | None = None, format: str = "e4m3"
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Rounds `x / scales` to nearest even, saturating, and returns (codes, scales). NaN is kept.

    There is a scale for each row of the last axis, or one number for all. By default a row's scale
    maps its largest finite magnitude to the format's maximum.
    """
    codes, used = call("quantize_fp8", x, _per_row(scales, x), format)
    return codes, used


def dequantize_fp8(
    codes: paddle.Tensor,
    scales: paddle.Tensor | float,
    format: str = "e4m3",
    *,
    dtype: str = "float32",
) -> paddle.Tensor:
    """Converts FP8 codes to `dtype`, multiplying each row by its scale."""
    return call("dequantize_fp8", codes, _per_row(scales, codes), format, dtype)[0]
