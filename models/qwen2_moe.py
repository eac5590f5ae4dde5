"""Qwen1.5-MoE and Qwen2-MoE: routed experts beside a shared one that has a gate."""

from dataclasses import replace

from paddle_moe.models import qwen2
from paddle_moe.models._common import (
    expert_counts,
)

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec, ExpertsSpec, Routing


def describe(config: Config) -> DecoderSpec:
    config = config.with_defaults(num_experts_per_tok=4)
    late = qwen2.late_layers(config)
    spec = qwen2.qwen_decoder(config, range(0, min(late.start, late.stop), 2))
    shared_width = config.count("shared_expert_intermediate_size")
    return replace(
        spec,
        qkv_bias=config.flag("qkv_bias", True),
        experts=replace(routed_experts(config), shared_width=shared_width, shared_gate=True),
        renames={"shared_expert.": "shared_experts."},
    )


def routed_experts(config: Config) -> ExpertsSpec:
    experts, top_k = expert_counts(config, "num_experts", "num_local_experts")
    step, dense = config.count("decoder_sparse_step", 1), config.sequence("mlp_only_layers")
    sparse = range(step - 1, config.count("num_hidden_layers"), step)
    return ExpertsSpec(
        experts,
        config.count("moe_intermediate_size"),
        Routing(top_k, renormalize=config.flag("norm_topk_prob")),
        [index for index in sparse if index not in dense],
    )
