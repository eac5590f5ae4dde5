"""GLM-4.5 and 4.6: DeepSeek-V3's experts, with grouped heads of which only a part is rotated."""

from dataclasses import replace

from paddle_moe.models import deepseek_v2, deepseek_v3
from paddle_moe.models._common import (
    dense_decoder,
    prediction_layers,
)

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec


def describe(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        **deepseek_v3.BIASED_ROUTING,
        n_group=1,
        topk_group=1,
        first_k_dense_replace=1,
        num_key_value_heads=8,
        partial_rotary_factor=0.5,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
    )
    return replace(
        dense_decoder(config, partial_rope=True),
        qkv_bias=config.flag("attention_bias"),
        qk_norm="each head" if config.flag("use_qk_norm") else None,
        experts=deepseek_v2.grouped_experts(config),
        unused=prediction_layers(config),
    )
