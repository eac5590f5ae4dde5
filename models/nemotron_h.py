"""NVIDIA's Nemotron-H and Nemotron 3. A layer is one of Mamba-2, attention without RoPE, an ungated
MLP, and ungated experts with DeepSeek-V3's routing."""

from dataclasses import replace

from paddle_moe.config import Config
from paddle_moe.decoder.spec import (
    AttentionSpec,
    DecoderSpec,
    LayerSpec,
    Mamba2Spec,
    MlpSpec,
    MoeSpec,
    NormSpec,
)
from paddle_moe.models import deepseek_v2, deepseek_v3
from paddle_moe.models._common import (
    ACTIVATIONS,
    ATTENTION_TYPES,
    RECURRENT_TYPES,
    conv_taps,
    head_counts,
    layer_types_key,
    state_size,
    time_step_limits,
)

_LETTERS = {"M": RECURRENT_TYPES, "*": ATTENTION_TYPES, "-": ("mlp",), "E": ("moe",)}
# The checkpoint calls every kind of module `mixer`.
_RENAMES = {
    "backbone.": "model.",
    ".embedding.": ".embed_tokens.",  # as some versions of transformers save it
    ".embeddings.": ".embed_tokens.",
    **{f".mixer.{part}_proj.": f".self_attn.{part}_proj." for part in "qkvo"},
    **{
        f".mixer.{part}": f".mamba.{part}"
        for part in ("in_proj", "conv1d", "A_log", "dt_bias", "D", "norm", "out_proj")
    },
    ".mixer.": ".mlp.",
    "fc1_latent_proj": "descend",
    "fc2_latent_proj": "ascend",
}
_EARLIER_KEYS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
    "attention_head_dim": "head_dim",
}


def describe(config: Config) -> DecoderSpec:
    earlier = {key: config.get(old) for old, key in _EARLIER_KEYS.items() if old in config}
    config = config.with_defaults(**earlier).with_defaults(
        num_key_value_heads=8, mamba_num_heads=128, n_groups=8, layer_norm_epsilon=1e-5
    )
    config.require("block_configs")  # layers of several sizes, in the pruned models
    norm, pattern = NormSpec("norm", config.number("layer_norm_epsilon")), _pattern(config)
    layers = {letter: _read_layer(config, letter, norm) for letter in dict.fromkeys(pattern)}
    return DecoderSpec(
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        max_positions=config.count("max_position_embeddings", 4096, limit=1 << 30),
        layers=tuple(layers[letter] for letter in pattern),
        final_norm=replace(norm, name="norm_f"),
        tied_embeddings=config.flag("tie_word_embeddings"),
        renames=_RENAMES,
        skipped_prefixes=("mtp.",),
    )


def _pattern(config: Config) -> str:
    """A letter for each layer."""
    key = layer_types_key(config)
    if key in config:
        kinds = config.sequence(key)
        pattern = "".join(next((n for n in _LETTERS if k in _LETTERS[n]), "?") for k in kinds)
    else:
        key = "hybrid_override_pattern"
        pattern = str(config.get(key))
    if not set(pattern) <= set(_LETTERS) or not set(pattern) & set("M*"):
        raise config.refuse(key, "must list Mamba or attention layers, and any MLP or MoE layers")
    return pattern


def _read_layer(config: Config, letter: str, norm: NormSpec) -> LayerSpec:
    if letter in "M*":
        mixer = _read_mamba(config) if letter == "M" else _read_attention(config)
        return LayerSpec(norm, mixer, norm, None)
    feed_forward = _read_moe(config) if letter == "E" else _read_mlp(config, "intermediate_size")
    return LayerSpec(norm, None, norm, feed_forward)


def _read_mamba(config: Config) -> Mamba2Spec:
    config.require("mamba_hidden_act", "silu", "swish")
    heads, groups = head_counts(config, "mamba_num_heads", "n_groups")
    return Mamba2Spec(
        heads,
        groups,
        key_dim=state_size(config, "ssm_state_size", 128),
        value_dim=config.count("mamba_head_dim", 64),
        conv_taps=conv_taps(config, "conv_kernel"),
        norm_epsilon=config.number("layer_norm_epsilon"),
        conv_bias=config.flag("use_conv_bias", True),
        bias=config.flag("use_bias"),
        dt_limits=time_step_limits(config),
    )


def _read_attention(config: Config) -> AttentionSpec:
    config.require("attention_bias", False)
    config.require("sliding_window")
    heads, kv_heads = head_counts(config, "num_attention_heads", "num_key_value_heads")
    return AttentionSpec(heads, kv_heads, config.count("head_dim", 128), rope=None)


def _read_mlp(config: Config, size_key: str) -> MlpSpec:
    activation = ACTIVATIONS[config.choice("mlp_hidden_act", ACTIVATIONS, "relu2")]
    return MlpSpec(config.count(size_key), activation, config.flag("mlp_bias"), gated=False)


def _read_moe(config: Config) -> MoeSpec:
    config = config.with_defaults(num_experts_per_tok=2, n_group=1, topk_group=1)
    config = config.with_defaults(**deepseek_v3.BIASED_ROUTING)
    config.require("n_shared_experts", 1)
    expert = replace(_read_mlp(config, "moe_intermediate_size"), bias=False)
    shared = _read_mlp(config, "moe_shared_expert_intermediate_size")
    moe = deepseek_v2.read_moe(config, expert, shared)
    if "moe_latent_size" not in config:
        return moe
    config.require("mlp_bias", False)
    return replace(moe, latent_size=config.count("moe_latent_size"))
