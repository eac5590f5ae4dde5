"""ERNIE 4.5 MoE: shared experts, and a bias that steers the choice among softmax scores."""

from dataclasses import replace

from paddle_moe.models import ernie4_5
from paddle_moe.models._common import (
    expert_counts,
)

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec, ExpertsSpec, Routing


def describe(config: Config) -> DecoderSpec:
    # Only Baidu's own config class has a moe_gate, and by default it has no shared experts.
    shared = 0 if "moe_gate" in config else 2
    config = config.with_defaults(num_key_value_heads=4, moe_k=6, moe_num_shared_experts=shared)
    config.require("moe_gate_act", "softmax")
    config.require("moe_norm_min", 1e-12)
    spec = ernie4_5.ernie_decoder(config)
    experts, top_k = expert_counts(config, "moe_num_experts", "num_experts", top_k="moe_k")
    first = config.count("moe_layer_start_index", 1, least=0)
    last = config.count("moe_layer_end_index", -1, least=-1)
    step = config.count("moe_layer_interval", 1)
    sparse = range(step - 1, spec.layers if last == -1 else min(last + 1, spec.layers), step)
    width = config.count("moe_intermediate_size")
    return replace(
        spec,
        head_bias=spec.mlp_bias,
        experts=ExpertsSpec(
            experts,
            width,
            Routing(top_k),
            [index for index in sparse if index >= first],
            routing_bias=True,
            shared_width=width * config.count("moe_num_shared_experts", 0, least=0),
        ),
        renames={"gate.moe_statics.": "moe_statics.", "moe_statics.e_score": "gate.e_score"},
        unused=("model.mtp_",),
    )
