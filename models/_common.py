"""Config keys that several families spell alike."""

from collections.abc import Iterable

from paddle_moe.config import Config
from paddle_moe.decoder.rope import read_rope
from paddle_moe.decoder.spec import DecoderSpec

ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}


def dense_decoder(
    config: Config, *, head_width: int | None = None, partial_rope: bool = False
) -> DecoderSpec:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.refuse("num_key_value_heads", f"must divide the {heads} attention heads")
    head_width = head_width or config.count("head_dim", hidden // heads)
    return DecoderSpec(
        vocabulary=config.count("vocab_size"),
        hidden=hidden,
        layers=config.count("num_hidden_layers", limit=4096),
        heads=heads,
        kv_heads=kv_heads,
        key_width=head_width,
        value_width=head_width,
        mlp_width=config.count("intermediate_size"),
        activation=ACTIVATIONS[config.choice("hidden_act", ACTIVATIONS, "silu")],
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        rope=read_rope(config, head_width, may_be_partial=partial_rope),
        tied_embeddings=config.flag("tie_word_embeddings"),
    )


def sliding_windows(config: Config, layers: Iterable[int]) -> dict[int, int]:
    """`sliding_window` for the given layers, or for those that `layer_types` marks."""
    if "sliding_window" not in config:
        return {}
    if kinds := config.sequence("layer_types"):
        known = all(kind in ("full_attention", "sliding_attention") for kind in kinds)
        if not known or len(kinds) != config.count("num_hidden_layers"):
            raise config.refuse(
                "layer_types", "must be full_attention or sliding_attention for each layer"
            )
        layers = (index for index, kind in enumerate(kinds) if kind == "sliding_attention")
    return {index: config.count("sliding_window", limit=1 << 30) for index in layers}


def expert_counts(
    config: Config, *count_keys: str, top_k: str = "num_experts_per_tok"
) -> tuple[int, int]:
    """The experts of a layer, under the first of the keys that is there, and those of a token."""
    key = next((key for key in count_keys if key in config), count_keys[0])
    experts = config.count(key, limit=1 << 16)
    return experts, config.count(top_k, limit=experts)


def prediction_layers(config: Config) -> tuple[str, ...]:
    """The multi-token-prediction layers, which follow the last real one."""
    first = config.count("num_hidden_layers")
    extra = config.count("num_nextn_predict_layers", 1, least=0, limit=64)
    return tuple(f"model.layers.{first + index}." for index in range(extra))
