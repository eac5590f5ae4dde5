"""gpt-oss: attention sinks, a window in every other layer, and biased experts with clamps."""

from dataclasses import replace

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec, FusedLayout, MlpSpec, MoeSpec, Routing
from paddle_moe.models._common import (
    expert_counts,
    layer_count,
    read_attention,
    read_decoder,
    with_sliding_window,
)

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


def describe(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        head_dim=64,
        num_key_value_heads=8,
        num_experts_per_tok=4,
        max_position_embeddings=131072,
        rope_theta=150000.0,
        rms_norm_eps=1e-5,
        sliding_window=128,
    )
    if "rope_scaling" not in config and "rope_parameters" not in config:
        config = Config(config.given | {"rope_scaling": _YARN}, config.origin)
    attention = read_attention(config, bias=config.flag("attention_bias", True))
    spec = read_decoder(config, replace(attention, sinks=True))
    spec = with_sliding_window(spec, config, range(0, layer_count(config), 2))
    experts, top_k = expert_counts(config, "num_local_experts", "num_experts")
    moe = MoeSpec(
        experts,
        MlpSpec(config.count("intermediate_size"), "clamped_swiglu", bias=True),
        Routing(top_k),
        router_bias=True,
        swiglu_alpha=config.number("swiglu_alpha", 1.702),
        swiglu_limit=config.number("swiglu_limit", 7.0),
    )
    return replace(
        spec.with_layers(feed_forward=moe),
        overflows_float16=True,
        renames={".router.": ".gate."},
        fused_layout=FusedLayout(interleaved=True, transposed_stacks=True),
    )
