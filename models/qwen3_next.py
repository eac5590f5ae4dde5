"""Qwen3-Next: Qwen3.5-MoE whose checkpoints fuse the delta net's input projections."""

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec
from paddle_moe.models import qwen3_5_moe


def describe(config: Config) -> DecoderSpec:
    return qwen3_5_moe.describe(config.with_defaults(num_experts_per_tok=10))
