"""GLM-4.7-Flash: DeepSeek-V3 with other defaults."""

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec
from paddle_moe.models import deepseek_v3


def describe(config: Config) -> DecoderSpec:
    return deepseek_v3.describe(
        config.with_defaults(
            q_lora_rank=768,
            qk_nope_head_dim=192,
            v_head_dim=256,
            num_experts_per_tok=4,
            routed_scaling_factor=1.8,
            n_group=1,
            topk_group=1,
            first_k_dense_replace=1,
            max_position_embeddings=202752,
            rms_norm_eps=1e-5,
        )
    )
