"""Gemma, spelled as its published checkpoints are."""

from tests.support.nesting import nested_names
from tests.support.tiny_configs.llama_like import BOS, END_OF_TURN, EOS, VOCABULARY, linear, mlp

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 42,
    "intermediate_size": 52,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "sliding_window": 23,
    "max_position_embeddings": 1024,
    "final_logit_softcapping": 4.0,
}
_TOKENS = {"bos_token_id": BOS, "eos_token_id": [EOS, END_OF_TURN]}
_SMALL_TOWER = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
CONFIGS = {
    "gemma3": {
        "model_type": "gemma3",
        "torch_dtype": "bfloat16",
        **_TOKENS,
        "vision_config": {"model_type": "siglip_vision_model", **_SMALL_TOWER},
        "text_config": {
            **_SIZES,
            "model_type": "gemma3_text",
            "num_hidden_layers": 3,
            "sliding_window_pattern": 2,
            "query_pre_attn_scalar": 14,
            "rope_local_base_freq": 300.0,
            "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
            # transformers applies the cap only if it loads the text model alone.
            "final_logit_softcapping": None,
        },
    },
}
_NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")


def _layer(config):
    hidden, head = config["hidden_size"], config["head_dim"]
    q, kv = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    return {
        **{f"{norm}_layernorm.weight": (hidden,) for norm in _NORMS},
        **linear("self_attn.q_proj", q, hidden),
        **linear("self_attn.k_proj", kv, hidden),
        **linear("self_attn.v_proj", kv, hidden),
        **linear("self_attn.o_proj", hidden, q),
        "self_attn.q_norm.weight": (head,),
        "self_attn.k_norm.weight": (head,),
        **mlp("mlp.", hidden, config["intermediate_size"]),
    }


def tensor_shapes(name, config):
    hidden = config["hidden_size"]
    shapes = linear("model.embed_tokens", VOCABULARY, hidden) | {"model.norm.weight": (hidden,)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{part}": shape for part, shape in _layer(config).items()}
    return nested_names(shapes, "language_model.model.")


def adjust(tensor, values):
    is_gemma3 = tensor.startswith("language_model.")
    return values - 1 if is_gemma3 and "norm" in tensor else values
