"""Qwen3.5-MoE: Qwen3.5 with Qwen2-MoE's experts."""

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec
from paddle_moe.models import qwen2_moe, qwen3_5


def describe(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        num_key_value_heads=2, num_experts_per_tok=8, norm_topk_prob=True, intermediate_size=5632
    )
    return qwen2_moe.with_experts(qwen3_5.describe(config), config)
