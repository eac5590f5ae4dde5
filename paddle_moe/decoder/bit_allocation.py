"""Chooses which matrices of a 4-bit model get 8 bits.

The projections to queries, keys and values lose the most for their size. In an MoE model, whatever
every token passes through is small beside the routed experts, and loses more than they do.
"""

from collections import Counter

from paddle_moe.decoder.spec import (
    AttentionSpec,
    DecoderSpec,
    FeedForwardSpec,
    MixerSpec,
    MlpSpec,
    RecurrentSpec,
)
from paddle_moe.decoder.weights import Part

# At most this share of the layers' weights gets 8 bits, which adds an eighth to their bytes.
_MAX_SHARE = 1 / 6


def _mixer_weights(spec: MixerSpec, hidden: int) -> dict[Part, int]:
    if isinstance(spec, AttentionSpec):
        qkv = (
            hidden * (spec.num_heads + len(spec.kv_projections) * spec.num_kv_heads) * spec.head_dim
        )
        output = hidden * spec.num_heads * spec.head_dim
        return {"qkv": qkv, "dense": (1 + spec.output_gate) * output}
    if isinstance(spec, RecurrentSpec):
        return {"dense": hidden * (spec.input_channels + spec.value_channels)}
    q_rank, kv_rank, nope_dim = spec.q_lora_rank or 0, spec.kv_lora_rank, spec.qk_nope_head_dim
    down = hidden * (q_rank + kv_rank + spec.rope.dim)
    up = (q_rank or hidden) * (nope_dim + spec.rope.dim) + kv_rank * (nope_dim + spec.v_head_dim)
    return {"qkv": down + spec.num_heads * up, "dense": hidden * spec.num_heads * spec.v_head_dim}


def _mlp_weights(spec: MlpSpec | None, hidden: int) -> int:
    return (2 + spec.gated) * hidden * spec.intermediate_size if spec else 0


def _feed_forward_weights(spec: FeedForwardSpec, hidden: int) -> dict[Part, int]:
    if isinstance(spec, MlpSpec):
        return {"dense": _mlp_weights(spec, hidden)}
    return {
        "dense": _mlp_weights(spec.shared_expert, hidden) + 2 * hidden * (spec.latent_size or 0),
        "experts": spec.num_experts * _mlp_weights(spec.expert, spec.latent_size or hidden),
    }


def eight_bit_parts(spec: DecoderSpec) -> tuple[Part, ...]:
    """The choice depends on the whole model only, so it is the same for every rank layout."""
    weights: Counter[Part] = Counter()
    for layer in spec.layers:
        if layer.mixer:
            weights.update(_mixer_weights(layer.mixer, spec.hidden_size))
        if layer.feed_forward:
            weights.update(_feed_forward_weights(layer.feed_forward, spec.hidden_size))
    choices: tuple[tuple[Part, ...], ...] = ("qkv", "dense"), ("qkv",), ()
    budget = _MAX_SHARE * weights.total()
    return next(parts for parts in choices if sum(weights[part] for part in parts) <= budget)
