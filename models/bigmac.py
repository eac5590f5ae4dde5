"""BigMac: Llama whose MLPs are `paddle_moe.layers.MoE`, with or without latent projections."""

from dataclasses import replace

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec, MoeSpec, Routing
from paddle_moe.models._common import expert_counts, read_attention, read_decoder, read_mlp

FORMAT_VERSION = 1


def describe(config: Config) -> DecoderSpec:
    if (version := config.count("format_version")) > FORMAT_VERSION:
        raise config.refuse(
            "format_version", f"{version} needs a later paddle_moe; this one reads {FORMAT_VERSION}"
        )
    spec = read_decoder(config, read_attention(config))
    experts, top_k = expert_counts(config, "num_experts")
    routing = Routing(
        top_k,
        config.choice("scoring_func", ("softmax", "sigmoid"), "softmax"),
        config.flag("norm_topk_prob", True),
        config.number("routed_scaling_factor", 1),
    )
    moe = MoeSpec(
        experts,
        replace(read_mlp(config), gated=config.flag("gated_experts")),
        routing,
        latent_size=config.count("moe_latent_size") if "moe_latent_size" in config else None,
    )
    return spec.with_layers(feed_forward=moe)
