"""Llama 2 and 3, and models that share their architecture, such as SmolLM2."""

from paddle_moe.checkpoint.config import Config
from paddle_moe.checkpoint.rope import read_rope
from paddle_moe.layers.spec import DecoderSpec

ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}


def describe(config: Config) -> DecoderSpec:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.refuse("num_key_value_heads", f"must divide the {heads} attention heads")
    head_width = config.count("head_dim", hidden // heads)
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
        rope=read_rope(config, head_width),
        tied_embeddings=config.flag("tie_word_embeddings"),
        attention_bias=config.flag("attention_bias"),
        mlp_bias=config.flag("mlp_bias"),
    )
