"""What Gemma 3 and Gemma 4 share."""

from collections.abc import Container, Sequence
from dataclasses import replace

from paddle_moe.config import Config
from paddle_moe.decoder.spec import AttentionSpec, DecoderSpec
from paddle_moe.models._common import (
    ACTIVATIONS,
    layer_count,
    layers_marked,
    read_attention,
    read_decoder,
)

FULL, SLIDING = "full_attention", "sliding_attention"
# A published `text_config` leaves out whatever has its default.
DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}


def layer_kinds(config: Config, period: int) -> list[str]:
    full: Container[int] = range(period - 1, layer_count(config), period)
    if config.sequence("layer_types"):
        full = layers_marked(config, "layer_types", FULL, SLIDING)
    return [FULL if index in full else SLIDING for index in range(layer_count(config))]


def gemma_attention(config: Config, kind: str, scale: float) -> AttentionSpec:
    """Each kind of layer has a section of `rope_parameters`."""
    rope = config.section("rope_parameters").section(kind).given
    config = config.with_values(rope_parameters=rope)
    return replace(
        read_attention(config, bias=config.flag("attention_bias")),
        sliding_window=config.count("sliding_window", limit=1 << 30) if kind == SLIDING else None,
        scale=scale,
        qk_norm="each head",
    )


def gemma_decoder(
    config: Config, mixers: Sequence[AttentionSpec], norm_offset: float = 0.0
) -> DecoderSpec:
    activation = config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")
    spec = read_decoder(
        config.with_values(hidden_act=activation), mixers[0], norm_offset=norm_offset
    )
    layer = replace(
        spec.layers[0],
        mixer_output_norm=replace(spec.final_norm, name="post_attention_layernorm"),
        feed_forward_norm=replace(spec.final_norm, name="pre_feedforward_layernorm"),
        feed_forward_output_norm=replace(spec.final_norm, name="post_feedforward_layernorm"),
    )
    cap = "final_logit_softcapping"
    return replace(
        spec,
        layers=tuple(replace(layer, mixer=mixer) for mixer in mixers),
        # The published context already includes the scaling of the full layers' RoPE.
        max_positions=config.count("max_position_embeddings", limit=1 << 30),
        embedding_scale=spec.hidden_size**0.5,
        logit_cap=config.number(cap) if cap in config else None,
        overflows_float16=True,
    ).with_mixers(qk_norm_offset=norm_offset)
