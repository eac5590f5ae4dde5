"""NVIDIA ModelOpt's FP8 and NVFP4."""

from paddle_moe.checkpoint.quantized.parts import Method, Parts
from paddle_moe.checkpoint.quantized.scaled import (
    FP8,
    NVFP4_GROUP,
    PER_ROW,
    PER_TENSOR,
    fp8_encoding,
    join_fp8,
    join_nvfp4,
    nvfp4_encoding,
)
from paddle_moe.checkpoint.stored import StoredTensor
from paddle_moe.config import Config

_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4")
_MIXED = "MIXED_PRECISION"


def _is_nvfp4(settings: Config) -> bool:
    if is_nvfp4 := settings.choice("quant_algo", _ALGORITHMS).endswith("NVFP4"):
        settings.require("group_size", NVFP4_GROUP)
    return is_nvfp4


def _stem(tensor: StoredTensor) -> str | None:
    is_codes = tensor.dtype in (FP8, "uint8") and not tensor.name.endswith("_scale")
    return tensor.name if is_codes else None


def _join(parts: Parts) -> StoredTensor:
    if parts.codes.dtype == FP8:
        return join_fp8(parts, "_scale", [PER_TENSOR, PER_ROW])
    return join_nvfp4(parts, "_scale_2")


def read(settings: Config) -> Method | None:
    if "quantization" in settings:
        settings = settings.section("quantization")
    if "quant_algo" not in settings:  # only the KV cache is quantised
        return None
    encodings = {True: nvfp4_encoding(), False: fp8_encoding(PER_TENSOR)}
    if settings.get("quant_algo") != _MIXED:
        return Method(encodings[_is_nvfp4(settings)], _stem, _join)
    layers = settings.section("quantized_layers")
    is_nvfp4 = {name: _is_nvfp4(layers.section(name)) for name, _ in layers.items()}
    listed = {name: encodings[each] for name, each in is_nvfp4.items()}
    # A count of entries says nothing of their size, as one may stand for all of a layer's experts.
    return Method(encodings[any(is_nvfp4.values())], _stem, _join, listed_encodings=listed)
