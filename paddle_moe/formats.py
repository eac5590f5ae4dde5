"""The names of the low-precision formats. It needs no Paddle."""

# The 8-bit formats come before the 4-bit ones. At each bit width the faster format is first.
QUANT_TYPES = ("a8w8", "weight_only_int8", "a8w4", "weight_only_int4")
HADAMARD_QUANT_TYPES = CPU_ONLY_QUANT_TYPES = ("a8w8", "a8w4")
FOUR_BIT_QUANT_TYPES = ("a8w4", "weight_only_int4")
# A 4-bit model's embedding and LM head are too sensitive for 4 bits, and get these formats.
EIGHT_BIT_TWINS = {"a8w4": "a8w8", "weight_only_int4": "weight_only_int8"}
# The packed formats of E4M3 weights, keyed by the number of inputs that share a scale.
FP8_FORMATS = {128: "fp8", 64: "fp8_by_64"}
# The quant_method in the config of an exported folder.
EXPORT_METHOD = "paddle_moe"
# The dtypes of the key cache and the value cache, for each kv_cache_dtype.
KV_CACHE_TYPES = {
    "float16": ("float16", "float16"),
    "float32": ("float32", "float32"),
    "fp8_hybrid": ("float16", "uint8"),
    "int8": ("int8", "int8"),
}


def check_gpu_format(name: str | None) -> None:
    """Raises ValueError for a weight format that has no GPU kernels."""
    if name in CPU_ONLY_QUANT_TYPES:
        raise ValueError(
            f"quant_type {name} is for CPU only; the nearest on a GPU is weight_only_int{name[-1]}"
        )


def cache_row_width(width: int, dtype: str) -> int:
    """Returns the size of a cache's last axis. An 8-bit cache adds a float32 scale per token."""
    return width + 4 * dtype.endswith("int8")
