"""DeepSeek-V2 and V2-Lite: latent attention, shared experts, and routing within groups."""

from dataclasses import replace

from paddle_moe.config import Config
from paddle_moe.decoder.rope import read_rope
from paddle_moe.decoder.spec import DecoderSpec, LatentAttentionSpec, MlpSpec, MoeSpec, Routing
from paddle_moe.models._common import (
    expert_counts,
    layers_marked,
    mtp_prefixes,
    read_decoder,
    read_mlp,
    shared_expert,
)

# "gready" is PaddleNLP's default.
_METHODS = ("greedy", "gready", "group_limited_greedy", "noaux_tc")


def describe(config: Config) -> DecoderSpec:
    # DeepSeek's code, transformers and PaddleNLP each give this a different meaning for V2.
    config.require("norm_topk_prob", False)
    return mla_decoder(config.with_defaults(n_shared_experts=2))


def mla_decoder(config: Config) -> DecoderSpec:
    config = config.with_defaults(q_lora_rank=1536)
    nope_dim, rope_dim = config.count("qk_nope_head_dim", 128), config.count("qk_rope_head_dim", 64)
    rope = read_rope(config, rope_dim, interleaved=config.flag("rope_interleave", True))
    attention = LatentAttentionSpec(
        config.count("num_attention_heads"),
        config.count("q_lora_rank") if "q_lora_rank" in config else None,
        config.count("kv_lora_rank", 512),
        nope_dim,
        config.count("v_head_dim", 128),
        rope,
        scale=(nope_dim + rope_dim) ** -0.5 * rope.mla_score_scale,
        bias=config.flag("attention_bias"),
    )
    bias = config.flag("mlp_bias")
    return with_experts(read_decoder(config, attention, mlp_bias=bias), config, shared_bias=bias)


def read_moe(config: Config, expert: MlpSpec, shared: MlpSpec | None) -> MoeSpec:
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
    return MoeSpec(
        experts, expert, routing, routing_bias=method == "noaux_tc", shared_expert=shared
    )


def with_experts(spec: DecoderSpec, config: Config, *, shared_bias: bool = False) -> DecoderSpec:
    config.require("moe_layer_freq", 1)
    shared = shared_expert(config, "n_shared_experts", bias=shared_bias)
    moe = read_moe(config, read_mlp(config, "moe_intermediate_size"), shared)
    layers = {*range(config.count("first_k_dense_replace", 0, minimum=0), len(spec.layers))}
    if "mlp_layer_types" in config:
        layers = layers_marked(config, "mlp_layer_types", "sparse", "dense")
    spec = spec.with_layers(layers, feed_forward=moe)
    return replace(spec, skipped_prefixes=mtp_prefixes(config))
