"""BigMac: Llama whose MLPs are `paddle_moe.layers.MoE`, with or without a latent."""

from dataclasses import replace

from paddle_moe.models._common import dense_decoder, expert_counts

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec, ExpertsSpec, Routing

FORMAT_VERSION = 1


def describe(config: Config) -> DecoderSpec:
    if (version := config.count("format_version")) > FORMAT_VERSION:
        raise config.refuse(
            "format_version", f"{version} needs a later paddle_moe; this one reads {FORMAT_VERSION}"
        )
    spec = dense_decoder(config)
    experts, top_k = expert_counts(config, "num_experts")
    scoring = config.choice("scoring_func", ("softmax", "sigmoid"), "softmax")
    routing = Routing(
        top_k,
        scoring,
        config.flag("norm_topk_prob", True),
        config.number("routed_scaling_factor", 1),
    )
    return replace(
        spec,
        experts=ExpertsSpec(
            experts,
            spec.mlp_width,
            routing,
            range(spec.layers),
            gated=config.flag("gated_experts"),
            latent_width=config.count("moe_latent_size") if "moe_latent_size" in config else None,
        ),
    )
