"""DeepSeek-V2 and V2-Lite: latent attention, shared experts, and routing within groups."""

from dataclasses import replace

from paddle_moe.models._common import (
    dense_decoder,
    expert_counts,
    prediction_layers,
)

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec, ExpertsSpec, LatentSpec, Routing

# "gready" is PaddleNLP's default.
_METHODS = ("greedy", "gready", "group_limited_greedy", "noaux_tc")


def describe(config: Config) -> DecoderSpec:
    # DeepSeek's code, transformers and PaddleNLP each give this a different meaning for V2.
    config.require("norm_topk_prob", False)
    return latent_decoder(config.with_defaults(n_shared_experts=2))


def latent_decoder(config: Config) -> DecoderSpec:
    config = config.with_defaults(q_lora_rank=1536)
    spec = dense_decoder(config, head_width=config.count("qk_rope_head_dim", 64))
    plain, bias = config.count("qk_nope_head_dim", 128), config.flag("attention_bias")
    query_width = config.count("q_lora_rank") if "q_lora_rank" in config else None
    return replace(
        spec,
        key_width=plain,
        value_width=config.count("v_head_dim", 128),
        latent=LatentSpec(config.count("kv_lora_rank", 512), query_width, norm_epsilon=1e-6),
        interleaved_rope=config.flag("rope_interleave", True),
        attention_scale=(plain + spec.key_width) ** -0.5 * spec.rope.softmax_gain,
        qkv_bias=bias,
        output_bias=bias,
        mlp_bias=config.flag("mlp_bias"),
        experts=grouped_experts(config),
        unused=prediction_layers(config),
    )


def grouped_experts(config: Config) -> ExpertsSpec:
    config.require("moe_layer_freq", 1)
    experts, top_k = expert_counts(config, "n_routed_experts", "num_local_experts", "num_experts")
    method = config.choice("topk_method", _METHODS, "greedy")
    groups = top_groups = 1
    if method in ("group_limited_greedy", "noaux_tc"):
        groups = config.count("n_group", limit=1024)
        top_groups = config.count("topk_group", limit=groups)
    group_top = 2 if method == "noaux_tc" and groups > 1 else 1
    if experts % groups or experts // groups < max(group_top, top_k / top_groups):
        raise config.refuse("n_group", f"{groups} does not suit {top_k} of {experts} experts")
    routing = Routing(
        top_k,
        config.choice("scoring_func", ("softmax", "sigmoid"), "softmax"),
        config.flag("norm_topk_prob"),
        config.number("routed_scaling_factor", 1.0),
        groups,
        top_groups,
        group_top,
    )
    width = config.count("moe_intermediate_size")
    layers = range(
        config.count("first_k_dense_replace", 0, least=0), config.count("num_hidden_layers")
    )
    shared_width = width * config.count("n_shared_experts", 0, least=0)
    return ExpertsSpec(experts, width, routing, layers, method == "noaux_tc", shared_width)
