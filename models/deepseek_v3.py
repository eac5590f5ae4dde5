"""DeepSeek-V3 and R1: V2 with sigmoid scores, and a bias that steers the choice of experts."""

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec
from paddle_moe.models import deepseek_v2

BIASED_ROUTING = {
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
}


def describe(config: Config) -> DecoderSpec:
    return deepseek_v2.mla_decoder(
        config.with_defaults(
            **BIASED_ROUTING,
            routed_scaling_factor=2.5,
            n_group=8,
            topk_group=4,
            first_k_dense_replace=3,
            max_position_embeddings=4096,
        )
    )
