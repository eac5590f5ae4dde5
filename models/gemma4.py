"""Gemma 4: Gemma 3 with plain norms, normed values, wider heads in the full layers and a scalar
after each layer. Small models add per-layer embeddings and shared caches, and one adds experts."""

from collections.abc import Iterator
from dataclasses import replace

from paddle_moe.config import Config
from paddle_moe.decoder.spec import (
    AttentionSpec,
    DecoderSpec,
    LayerEmbeddingSpec,
    MlpSpec,
    NormedMoeSpec,
    Routing,
)
from paddle_moe.models._common import expert_counts
from paddle_moe.models._gemma import (
    DEFAULTS,
    FULL,
    SLIDING,
    gemma_attention,
    gemma_decoder,
    layer_kinds,
)

_ROPE = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_EXPERT_RENAMES = {
    ".mlp.": ".mlp.shared_experts.",
    ".moe.experts.": ".experts.",  # as in some quantised checkpoints
    ".experts.": ".mlp.experts.",
    ".router.proj.": ".mlp.gate.",
    ".router.scale": ".mlp.router_norm.weight",
    ".router.per_expert_scale": ".mlp.expert_scales",
    ".pre_feedforward_layernorm.": ".mlp.shared_norm.",
    ".post_feedforward_layernorm_1.": ".mlp.shared_output_norm.",
    ".pre_feedforward_layernorm_2.": ".mlp.experts_norm.",
    ".post_feedforward_layernorm_2.": ".mlp.experts_output_norm.",
}
_GATE_RENAMES = {
    ".per_layer_input_gate.": ".per_layer.input_gate.",
    ".per_layer_projection.": ".per_layer.projection.",
}


def describe(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        **DEFAULTS, vocab_size=262144, num_hidden_layers=30, sliding_window=512
    )
    config.require("use_bidirectional_attention", "vision")
    config.require("rope_scaling", {})
    config = config.with_values(rope_parameters=config.get("rope_parameters", _ROPE))
    kinds = [*layer_kinds(config, period=6)[:-1], FULL]
    spec = gemma_decoder(config, list(_mixers(config, kinds))).with_layers(has_scalar=True)
    mlp, epsilon = spec.layers[0].feed_forward, spec.final_norm.epsilon
    assert isinstance(mlp, MlpSpec)

    readers = range(len(kinds) - _shared_layers(config, kinds), len(kinds))
    wide = replace(mlp, intermediate_size=2 * mlp.intermediate_size)
    mlps = [(None, mlp), (readers, wide if config.flag("use_double_wide_mlp") else mlp)]
    for layers, own in mlps:
        spec = spec.with_layers(layers, feed_forward=_feed_forward(config, own, epsilon))
    if config.flag("enable_moe_block"):
        spec = replace(spec.with_layers(feed_forward_norm=None), renames=_EXPERT_RENAMES)
    if size := config.count("hidden_size_per_layer_input", 256, minimum=0):
        if config.count("vocab_size_per_layer_input", 262144) != spec.vocab_size:
            raise config.refuse("vocab_size_per_layer_input", "must be the vocab_size")
        embeddings = LayerEmbeddingSpec(size, mlp.activation, epsilon)
        spec = replace(spec, layer_embeddings=embeddings, renames=spec.renames | _GATE_RENAMES)
    # The checkpoints keep key and value weights for layers that never use them.
    unused = (f"model.layers.{i}.self_attn.{part}_" for i in readers for part in "kv")
    return replace(spec, skipped_prefixes=tuple(unused))


def _shared_layers(config: Config, kinds: list[str]) -> int:
    count = config.count("num_kv_shared_layers", 0, minimum=0, limit=len(kinds))
    if set(kinds[: len(kinds) - count]) != set(kinds):
        raise config.refuse("num_kv_shared_layers", "must leave a cache for each kind of layer")
    return count


def _layer_configs(config: Config, kinds: list[str]) -> list[Config]:
    """transformers now saves the full layers' heads in `per_layer_config`."""
    if "per_layer_config" not in config:
        full = {"head_dim": config.count("global_head_dim", 512)}
        if config.flag("attention_k_eq_v") and "num_global_key_value_heads" in config:
            full["num_key_value_heads"] = config.count("num_global_key_value_heads")
        return [config.with_values(**full) if kind == FULL else config for kind in kinds]
    configs, section = [config] * len(kinds), config.section("per_layer_config")
    for key, _ in section.items():
        changes = section.section(key).given
        is_layer = key.isdecimal() and len(key) < 9 and int(key) < len(kinds)
        if not is_layer or changes.keys() - {"head_dim", "num_key_value_heads"}:
            raise section.refuse(key, "must be a layer's head_dim and num_key_value_heads")
        configs[int(key)] = config.with_values(**changes)
    return configs


def _mixers(config: Config, kinds: list[str]) -> Iterator[AttentionSpec]:
    writers = len(kinds) - _shared_layers(config, kinds)
    last_writer = {kind: index for index, kind in enumerate(kinds[:writers])}
    configs = _layer_configs(config, kinds)
    for index, kind in enumerate(kinds):
        source = last_writer[kind] if index >= writers else None
        yield replace(
            # A layer that shares a cache has that cache's heads.
            gemma_attention(configs[index if source is None else source], kind, scale=1.0),
            value_norm=True,
            keys_as_values=kind == FULL and config.flag("attention_k_eq_v"),
            cache_layer=source,
        )


def _feed_forward(config: Config, mlp: MlpSpec, epsilon: float) -> MlpSpec | NormedMoeSpec:
    if not config.flag("enable_moe_block"):
        return mlp
    experts, top_k = expert_counts(config, "num_experts", top_k="top_k_experts")
    expert = replace(mlp, intermediate_size=config.count("moe_intermediate_size"))
    return NormedMoeSpec(
        experts, expert, Routing(top_k), shared_expert=mlp, expert_scales=True, norm_epsilon=epsilon
    )
