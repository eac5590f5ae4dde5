"""OLMoE: routed experts, and one norm over all the queries and one over all the keys."""

from dataclasses import replace

from paddle_moe.models._common import (
    dense_decoder,
    expert_counts,
)

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec, ExpertsSpec, Routing


def describe(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        max_position_embeddings=4096, rms_norm_eps=1e-5, num_experts_per_tok=8
    )
    config.require("clip_qkv")
    spec, bias = dense_decoder(config), config.flag("attention_bias")
    experts, top_k = expert_counts(config, "num_experts", "num_local_experts")
    routing = Routing(top_k, renormalize=config.flag("norm_topk_prob"))
    return replace(
        spec,
        qk_norm="all heads",
        qkv_bias=bias,
        output_bias=bias,
        experts=ExpertsSpec(experts, spec.mlp_width, routing, range(spec.layers)),
    )
