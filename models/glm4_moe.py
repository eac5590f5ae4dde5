"""GLM-4.5 and 4.6: DeepSeek-V3's experts, with grouped-query attention and partial RoPE."""

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec
from paddle_moe.models import deepseek_v2, deepseek_v3
from paddle_moe.models._common import read_attention, read_decoder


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
    spec = read_decoder(config, read_attention(config, partial_rope=True)).with_mixers(
        qkv_bias=config.flag("attention_bias"),
        qk_norm="each head" if config.flag("use_qk_norm") else None,
    )
    return deepseek_v2.with_experts(spec, config)
