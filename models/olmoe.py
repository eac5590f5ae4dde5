"""OLMoE: routed experts, and one norm over all the queries and one over all the keys."""

from dataclasses import replace

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec, MoeSpec, Routing
from paddle_moe.models._common import expert_counts, read_attention, read_decoder, read_mlp


def describe(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        max_position_embeddings=4096, rms_norm_eps=1e-5, num_experts_per_tok=8
    )
    config.require("clip_qkv")
    attention = read_attention(config, bias=config.flag("attention_bias"))
    spec = read_decoder(config, replace(attention, qk_norm="all heads"))
    experts, top_k = expert_counts(config, "num_experts", "num_local_experts")
    routing = Routing(top_k, renormalize=config.flag("norm_topk_prob"))
    return spec.with_layers(feed_forward=MoeSpec(experts, read_mlp(config), routing))
