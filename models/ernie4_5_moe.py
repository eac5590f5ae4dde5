"""ERNIE 4.5 MoE: shared experts, and a bias that steers the choice among softmax scores."""

from dataclasses import replace

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec, MoeSpec, Routing
from paddle_moe.models import ernie4_5
from paddle_moe.models._common import expert_counts, read_mlp, shared_expert


def describe(config: Config) -> DecoderSpec:
    # Only Baidu's own config class has a moe_gate, and by default it has no shared experts.
    shared = 0 if "moe_gate" in config else 2
    config = config.with_defaults(num_key_value_heads=4, moe_k=6, moe_num_shared_experts=shared)
    config.require("moe_gate_act", "softmax")
    config.require("moe_norm_min", 1e-12)
    spec, bias = ernie4_5.ernie_decoder(config), config.flag("use_bias")
    experts, top_k = expert_counts(config, "moe_num_experts", "num_experts", top_k="moe_k")
    moe = MoeSpec(
        experts,
        read_mlp(config, "moe_intermediate_size"),
        Routing(top_k),
        routing_bias=True,
        shared_expert=shared_expert(config, "moe_num_shared_experts", bias=bias),
    )
    first = config.count("moe_layer_start_index", 1, minimum=0)
    last = config.count("moe_layer_end_index", -1, minimum=-1)
    step = config.count("moe_layer_interval", 1)
    candidates = range(first, len(spec.layers) if last == -1 else last + 1)
    layers = [index for index in range(step - 1, len(spec.layers), step) if index in candidates]
    return replace(
        spec.with_layers(layers, feed_forward=moe),
        head_bias=bias,
        renames={"gate.moe_statics.": "moe_statics.", "moe_statics.e_score": "gate.e_score"},
        skipped_prefixes=("model.mtp_",),
    )
