"""MiniMax-M2: Mixtral with sigmoid scores and a routing bias, OLMoE's norms, and partial RoPE."""

from dataclasses import replace

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec, MoeSpec, Routing
from paddle_moe.models import mixtral
from paddle_moe.models._common import (
    expert_counts,
    mtp_prefixes,
    read_attention,
    read_decoder,
    read_mlp,
)

# MiniMax's code and PaddleFormers have these switches. transformers has only the published values.
_PUBLISHED = {
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1,
    "n_group": 1,
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "shared_intermediate_size": 0,
    "sliding_window": None,
}
_FULL_ATTENTION = 1


def describe(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        head_dim=128,
        num_key_value_heads=8,
        num_experts_per_tok=8,
        rope_theta=5e6,
        max_position_embeddings=196608,
        num_nextn_predict_layers=config.get("num_mtp_modules"),
    )
    for key, value in _PUBLISHED.items():
        config.require(key, value)
    if any(kind != _FULL_ATTENTION for kind in config.sequence("attn_type_list")):
        raise config.refuse("attn_type_list", f"must be {_FULL_ATTENTION} for every layer")
    head_dim = config.count("head_dim")
    rotary_dim = config.count("rotary_dim", head_dim, limit=head_dim)
    config = config.with_defaults(partial_rotary_factor=rotary_dim / head_dim)

    attention = replace(read_attention(config, partial_rope=True), qk_norm="all heads")
    experts, top_k = expert_counts(config, "num_local_experts", "num_experts")
    moe = MoeSpec(experts, read_mlp(config), Routing(top_k, "sigmoid"), routing_bias=True)
    return replace(
        read_decoder(config, attention).with_layers(feed_forward=moe),
        renames=mixtral.RENAMES | {"mlp.e_score": "mlp.gate.e_score"},
        skipped_prefixes=mtp_prefixes(config),
    )
