"""Readers for the config keys that several families share."""

import math
from collections.abc import Collection
from dataclasses import replace

from paddle_moe.config import Config
from paddle_moe.decoder.rope import read_rope
from paddle_moe.decoder.spec import (
    AttentionSpec,
    DecoderSpec,
    LayerSpec,
    MixerSpec,
    MlpSpec,
    NormSpec,
)

ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}
# The present and the earlier name of each entry of `layer_types`.
RECURRENT_TYPES = ("linear_attention", "mamba")
ATTENTION_TYPES = ("full_attention", "attention")


def layer_count(config: Config) -> int:
    return config.count("num_hidden_layers", limit=4096)


def layers_marked(config: Config, key: str, kind: str, *other_kinds: str) -> set[int]:
    """The layers of one kind, from a list with the kind of each layer."""
    kinds, known = config.sequence(key), sorted({kind, *other_kinds})
    if len(kinds) != layer_count(config) or not all(each in known for each in kinds):
        raise config.refuse(key, f"must be {' or '.join(known)} for each layer")
    return {index for index, each in enumerate(kinds) if each == kind}


def head_counts(config: Config, heads_key: str, shared_key: str) -> tuple[int, int]:
    """The number of heads, and that of the key heads which they share."""
    heads = config.count(heads_key)
    shared = config.count(shared_key, heads)
    if heads % shared:
        raise config.refuse(shared_key, f"must divide the {heads} heads of {heads_key}")
    return heads, shared


def read_attention(
    config: Config, *, bias: bool = False, partial_rope: bool = False, interleaved: bool = False
) -> AttentionSpec:
    num_heads, num_kv_heads = head_counts(config, "num_attention_heads", "num_key_value_heads")
    head_dim = config.count("head_dim", config.count("hidden_size") // num_heads)
    rope = read_rope(config, head_dim, may_be_partial=partial_rope, interleaved=interleaved)
    spec = AttentionSpec(num_heads, num_kv_heads, head_dim, rope, qkv_bias=bias, output_bias=bias)
    return replace(spec, qk_norm_epsilon=config.number("rms_norm_eps", 1e-6))


def read_mlp(config: Config, size_key: str = "intermediate_size", *, bias: bool = False) -> MlpSpec:
    activation = ACTIVATIONS[config.choice("hidden_act", ACTIVATIONS, "silu")]
    return MlpSpec(config.count(size_key), activation, bias)


def read_decoder(
    config: Config, mixer: MixerSpec, *, mlp_bias: bool = False, norm_offset: float = 0.0
) -> DecoderSpec:
    """A dense model whose layers all have this mixer, which must have RoPE."""
    assert mixer.rope
    epsilon = config.number("rms_norm_eps", 1e-6)
    layer = LayerSpec(
        NormSpec("input_layernorm", epsilon, norm_offset),
        mixer,
        NormSpec("post_attention_layernorm", epsilon, norm_offset),
        read_mlp(config, bias=mlp_bias),
    )
    return DecoderSpec(
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        max_positions=mixer.rope.max_positions,
        layers=(layer,) * layer_count(config),
        final_norm=NormSpec("norm", epsilon, norm_offset),
        tied_embeddings=config.flag("tie_word_embeddings"),
    )


def with_sliding_window(
    spec: DecoderSpec, config: Config, layers: Collection[int] | None = None
) -> DecoderSpec:
    """Applies `sliding_window` to the layers that `layer_types` marks, or else to `layers`."""
    if "sliding_window" not in config:
        return spec
    if config.sequence("layer_types"):
        layers = layers_marked(config, "layer_types", "sliding_attention", "full_attention")
    if layers is not None and not layers:  # an unused window may have any value
        return spec
    return spec.with_mixers(layers, sliding_window=config.count("sliding_window", limit=1 << 30))


def layer_types_key(config: Config) -> str:
    return "layers_block_type" if "layers_block_type" in config else "layer_types"


def recurrent_layers(config: Config, default: Collection[int]) -> Collection[int]:
    """The layers that `layer_types` marks as recurrent, if it is given."""
    key = layer_types_key(config)
    if key not in config:
        return default
    known = *RECURRENT_TYPES, *ATTENTION_TYPES
    return {index for kind in RECURRENT_TYPES for index in layers_marked(config, key, kind, *known)}


def state_size(config: Config, key: str, default: int) -> int:
    """A recurrent layer's key size, which the kernels limit."""
    return config.count(key, default, limit=256)


def conv_taps(config: Config, key: str) -> int:
    return config.count(key, 4, minimum=2, limit=8)


def time_step_limits(config: Config, key: str = "time_step_limit") -> tuple[float, float]:
    """Mamba-2's least and greatest time step."""
    given = config.sequence(key) or [0, math.inf]
    limits = [math.inf if each == {"__float__": "Infinity"} else each for each in given]
    are_numbers = len(limits) == 2 and all(type(each) in (int, float) for each in limits)
    if not are_numbers or not 0 <= limits[0] <= limits[1]:
        raise config.refuse(key, f"must be a least and a greatest time step, got {given}")
    return float(limits[0]), float(limits[1])


def expert_counts(
    config: Config, *count_keys: str, top_k: str = "num_experts_per_tok"
) -> tuple[int, int]:
    """Returns (num_experts, top_k). The first of `count_keys` in the config gives num_experts."""
    key = next((key for key in count_keys if key in config), count_keys[0])
    experts = config.count(key, limit=1 << 16)
    return experts, config.count(top_k, limit=experts)


def shared_expert(config: Config, count_key: str, *, bias: bool) -> MlpSpec | None:
    """A layer's shared experts are stored as one wider MLP."""
    count = config.count(count_key, 0, minimum=0)
    mlp = read_mlp(config, "moe_intermediate_size", bias=bias)
    return replace(mlp, intermediate_size=count * mlp.intermediate_size) if count else None


def mtp_prefixes(config: Config) -> tuple[str, ...]:
    """The names of the multi-token-prediction layers, which follow the last real layer."""
    extra = config.count("num_nextn_predict_layers", 1, minimum=0, limit=64)
    return tuple(f"model.layers.{layer_count(config) + index}." for index in range(extra))
