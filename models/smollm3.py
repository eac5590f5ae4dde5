"""SmolLM3: Llama in which every fourth layer has no RoPE."""

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec
from paddle_moe.models import llama
from paddle_moe.models._common import layer_count, with_sliding_window


def describe(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        num_key_value_heads=4,
        max_position_embeddings=32768,
        rope_theta=2e6,
        tie_word_embeddings=True,
    )
    spec, count = llama.describe(config), layer_count(config)
    interval = config.count("no_rope_layer_interval", 4)
    without_rope = list(range(interval - 1, count, interval))
    # Despite its name, this list has a 1 for each layer that does have RoPE.
    if has_rope := config.sequence("no_rope_layers"):
        if len(has_rope) < count or not all(flag in (0, 1) for flag in has_rope):
            raise config.refuse("no_rope_layers", "must be 0 or 1 for each layer")
        without_rope = [index for index in range(count) if not has_rope[index]]
    spec = spec.with_mixers(without_rope, rope=None)
    # transformers masks by layer_types even when use_sliding_window is off.
    windowed = without_rope if config.flag("use_sliding_window") else []
    return with_sliding_window(spec, config, windowed)
