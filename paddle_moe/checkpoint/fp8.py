"""Block-scaled FP8 checkpoints, as DeepSeek-V3 and Qwen3 ship them."""

from dataclasses import replace

from paddle_moe.checkpoint.config import CheckpointError, Config
from paddle_moe.checkpoint.stored import BlockScales, StoredTensor

# Hugging Face's name for the method, and PaddleNLP's two.
_METHOD_KEYS = ("quant_method", "weight_quantize_algo", "quant_type")
_SCALES = "_scale_inv"


def fp8_block(config: Config) -> tuple[int, int] | None:
    """The rows and columns that share a scale, or None for floats. Any other method is refused."""
    section = config.section("quantization_config")
    if section.get("quant_method") != "fp8":
        for method in filter(None, map(section.get, _METHOD_KEYS)):
            raise config.refuse(
                "quantization_config",
                f"(method {method!r}) is not supported; use quant_type on the original model",
            )
        return None
    section.require("fmt", "e4m3")
    section.require("activation_scheme", "dynamic")
    block = section.sequence("weight_block_size")
    if len(block) != 2 or not all(type(side) is int and 0 < side < 1 << 24 for side in block):
        raise section.refuse("weight_block_size", f"must be two positive integers, got {block}")
    return block[0], block[1]


def attach_scales(tensors: dict[str, StoredTensor], config: Config) -> dict[str, StoredTensor]:
    """Makes each FP8 tensor and its scales one."""
    block, joined = fp8_block(config), dict(tensors)
    for name, tensor in tensors.items():
        if tensor.dtype != "float8_e4m3fn":
            continue
        where, table = f"{tensor.path}: {name} is FP8", joined.pop(name + _SCALES, None)
        if not block:
            raise CheckpointError(f"{where}, but config.json has no quantization_config for that")
        if not table or len(tensor.shape) < 2:
            raise CheckpointError(f"{where}, and must be a matrix with a {name}{_SCALES}")
        *stack, rows, columns = tensor.shape
        table.expect_shape((*stack, -(-rows // block[0]), -(-columns // block[1])))
        joined[name] = replace(tensor, block_scales=BlockScales(table, block, rows))
    return joined
