"""IBM's Granite 3 MoE: Llama with routed experts and four constant multipliers."""

from dataclasses import replace

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec, FeedForwardSpec, MoeSpec, Routing
from paddle_moe.models import llama
from paddle_moe.models._common import expert_counts, read_mlp


def describe(config: Config) -> DecoderSpec:
    return granite_decoder(config, read_moe(config))


def read_moe(config: Config) -> MoeSpec:
    config = config.with_defaults(num_local_experts=8, num_experts_per_tok=2)
    experts, top_k = expert_counts(config, "num_local_experts")
    return MoeSpec(experts, read_mlp(config), Routing(top_k))


def granite_decoder(config: Config, feed_forward: FeedForwardSpec) -> DecoderSpec:
    spec = llama.describe(config).with_mixers(scale=config.number("attention_multiplier", 1.0))
    residual_scale = config.number("residual_multiplier", 1.0)
    spec = spec.with_layers(feed_forward=feed_forward, residual_scale=residual_scale)
    return replace(
        spec,
        embedding_scale=config.number("embedding_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
        renames={
            "block_sparse_moe.": "mlp.",
            "input_linear.weight": "experts.gate_up_proj",
            "output_linear.weight": "experts.down_proj",
            "router.layer.": "router.",
            ".router.": ".gate.",
        },
    )
