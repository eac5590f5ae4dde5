"""`quant_method: "fp8"`: a scale for each block, as in DeepSeek-V3, or for each tensor."""

from paddle_moe.checkpoint.quantized.parts import Method, Parts, read_block_size
from paddle_moe.checkpoint.quantized.scaled import (
    FP8,
    PER_ROW,
    PER_TENSOR,
    Tiling,
    fp8_encoding,
    join_fp8,
)
from paddle_moe.checkpoint.stored import StoredTensor
from paddle_moe.config import Config


def read(settings: Config) -> Method:
    settings.require("fmt", "e4m3", "float8_e4m3fn")
    settings.require("activation_scheme", "dynamic", "static")
    tilings, endings = [PER_TENSOR, PER_ROW], ["_scale", "_scale_inv"]
    if "weight_block_size" in settings:
        tilings, endings = [Tiling(*read_block_size(settings, "weight_block_size"))], endings[::-1]

    def join(parts: Parts) -> StoredTensor:
        # Under either name, the scales multiply the codes.
        return join_fp8(parts, next(filter(parts.find, endings), endings[0]), tilings)

    return Method(fp8_encoding(tilings[0]), lambda t: t.name if t.dtype == FP8 else None, join)
