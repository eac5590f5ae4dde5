"""The size that is estimated from the settings of a partly quantised checkpoint."""

import pytest

from paddle_moe.checkpoint.footprint import Footprint
from paddle_moe.config import Config
from paddle_moe.parallel import Layout

MODEL = {
    "model_type": "llama",
    "vocab_size": 128,
    "hidden_size": 128,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
ATTENTION_WEIGHTS, MLP_WEIGHTS = 4 * 128 * 128, 3 * 128 * 512
NVFP4 = {"quant_algo": "NVFP4"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
FP8 = {"quant_method": "fp8"}
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"a": {"weights": {"num_bits": 4, "strategy": "group", "group_size": 32}}},
}


def size(settings):
    config = Config(MODEL | {"quantization_config": settings}, "config.json")
    return Footprint(config, None, None, Layout()).weight_bytes()


@pytest.mark.parametrize(
    ("settings", "change", "layers"),
    [
        (NVFP4, {"ignore": ["model.language_model.layers.1.self_attn*"]}, 1),
        (NVFP4, {"ignore": ["language_model.model.layers.*.self_attn.?_proj"]}, 2),
        (NVFP4, {"quantization": NVFP4 | {"exclude_modules": ["model.layers.0.self*"]}}, 1),
        (NVFP4, {"ignore": ["mtp.layers.0*", 7]}, 0),
        (GPTQ, {"dynamic": {"-:.*attn": {}, "+:.*mlp": {}}}, 2),
        (GPTQ, {"dynamic": {"-:.*attn$": {}}}, 0),
        (COMPRESSED, {"ignore": [r"re:^model\.layers.1\.self_attn\..*_proj$"]}, 1),
        (COMPRESSED, {"ignore": ["model.layers.0.self_attn", "re:(.*)*!", "re:("]}, 0),
        (FP8, {"modules_to_not_convert": ["self_attn", "mlp.gate"]}, 2),
    ],
)
def test_attention_that_is_left_out_counts_as_floats(settings, change, layers):
    saved_per_weight = (size(None) - size(settings)) / (2 * (ATTENTION_WEIGHTS + MLP_WEIGHTS))
    expected = size(settings) + layers * ATTENTION_WEIGHTS * saved_per_weight
    # Scales for whole rows are not in proportion to the weights.
    assert size(settings | change) == pytest.approx(expected, rel=0.01)


def test_mixed_precision_is_weighed_by_size_and_not_by_the_count_of_entries():
    algorithms = {f"self_attn.{part}_proj": "FP8" for part in "qkvo"}
    algorithms |= {f"mlp.{part}_proj": "NVFP4" for part in ("gate", "up", "down")}
    listed = {
        f"model.layers.{layer}.{name}": {"quant_algo": algorithm}
        for name, algorithm in algorithms.items()
        for layer in range(2)
    }
    share = ATTENTION_WEIGHTS / (ATTENTION_WEIGHTS + MLP_WEIGHTS)
    expected = share * size({"quant_algo": "FP8"}) + (1 - share) * size(NVFP4)
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed}
    assert size(mixed) == pytest.approx(expected, rel=0.01)
