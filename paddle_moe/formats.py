"""The names of the low-precision formats. It needs no Paddle."""

# From the most accurate to the smallest, and at each width the fastest first.
QUANT_TYPES = ("a8w8", "weight_only_int8", "a8w4", "weight_only_int4")
CPU_ONLY_QUANT_TYPES = ("a8w8", "a8w4")
# What the embedding and the head of a 4-bit model get, as they are too sensitive for 4 bits.
EIGHT_BIT_TWINS = {"a8w4": "a8w8", "weight_only_int4": "weight_only_int8"}
# The packed formats of E4M3 weights, by the inputs that share a scale.
FP8_FORMATS = {128: "fp8", 64: "fp8_by_64"}
# The types of the tensors for keys and for values.
KV_CACHE_TYPES = {
    "float16": ("float16", "float16"),
    "float32": ("float32", "float32"),
    "fp8_hybrid": ("float16", "uint8"),
    "int8": ("int8", "int8"),
}


def cache_row_width(width: int, dtype: str) -> int:
    """The last axis of a cache. An 8-bit one also holds a float32 scale for each token."""
    return width + 4 * dtype.endswith("int8")
