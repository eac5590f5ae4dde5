"""Mixtral: Mistral with routed experts."""

from dataclasses import replace

from paddle_moe.config import Config
from paddle_moe.decoder.spec import DecoderSpec, MoeSpec, Routing
from paddle_moe.models import mistral
from paddle_moe.models._common import expert_counts, read_mlp

RENAMES = {
    "block_sparse_moe.": "mlp.",
    ".w1.": ".gate_proj.",
    ".w3.": ".up_proj.",
    ".w2.": ".down_proj.",
}


def describe(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        sliding_window=None, rope_theta=1e6, rms_norm_eps=1e-5, num_experts_per_tok=2
    )
    spec = mistral.describe(config)
    experts, top_k = expert_counts(config, "num_local_experts", "num_experts")
    moe = MoeSpec(experts, read_mlp(config), Routing(top_k))
    return replace(spec.with_layers(feed_forward=moe), renames=RENAMES)
