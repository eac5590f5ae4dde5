"""Qwen1.5-MoE and Qwen2-MoE: routed experts, and a shared expert with a sigmoid gate."""

from dataclasses import replace

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec, MoeSpec, Routing
from paddle_moe.models import qwen2
from paddle_moe.models._common import expert_counts, layer_count, read_mlp


def describe(config: Config) -> DecoderSpec:
    config = config.with_defaults(num_experts_per_tok=4)
    late = qwen2.late_layers(config)
    spec = qwen2.qwen_decoder(config, range(0, min(late.start, late.stop), 2))
    return with_experts(spec.with_mixers(qkv_bias=config.flag("qkv_bias", True)), config)


def with_experts(spec: DecoderSpec, config: Config) -> DecoderSpec:
    shared = read_mlp(config, "shared_expert_intermediate_size")
    moe = replace(read_moe(config), shared_expert=shared, shared_expert_gate=True)
    spec = spec.with_layers(moe_layers(config), feed_forward=moe)
    return replace(spec, renames={"shared_expert.": "shared_experts."})


def read_moe(config: Config) -> MoeSpec:
    experts, top_k = expert_counts(config, "num_experts", "num_local_experts")
    routing = Routing(top_k, renormalize=config.flag("norm_topk_prob"))
    return MoeSpec(experts, read_mlp(config, "moe_intermediate_size"), routing)


def moe_layers(config: Config) -> list[int]:
    step, dense = config.count("decoder_sparse_step", 1), config.sequence("mlp_only_layers")
    return [index for index in range(step - 1, layer_count(config), step) if index not in dense]
