"""gpt-oss, with the tensors of its bfloat16 checkpoints. As in those, an expert is square."""

from tests.support.tiny_configs.llama_like import LLAMA, YARN_ROPE, linear

CONFIGS = {
    "gpt_oss": {
        **LLAMA,
        "model_type": "gpt_oss",
        "intermediate_size": 72,
        "head_dim": 20,
        "attention_bias": True,
        "num_local_experts": 5,
        "num_experts_per_tok": 3,
        "experts_per_token": 3,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 19,
        "rope_theta": 150000,
        "rope_scaling": {**YARN_ROPE, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
        "swiglu_limit": 1.75,
        "torch_dtype": "bfloat16",
    }
}


def tensor_shapes(name, config):
    hidden, width, experts = (
        config[key] for key in ("hidden_size", "intermediate_size", "num_local_experts")
    )
    heads = config["num_attention_heads"]
    queries, keys = heads * config["head_dim"], config["num_key_value_heads"] * config["head_dim"]
    layer = {
        "input_layernorm.weight": (hidden,),
        **linear("self_attn.q_proj", queries, hidden, bias=True),
        **linear("self_attn.k_proj", keys, hidden, bias=True),
        **linear("self_attn.v_proj", keys, hidden, bias=True),
        **linear("self_attn.o_proj", hidden, queries, bias=True),
        "self_attn.sinks": (heads,),
        "post_attention_layernorm.weight": (hidden,),
        **linear("mlp.router", experts, hidden, bias=True),
        "mlp.experts.gate_up_proj": (experts, hidden, 2 * width),
        "mlp.experts.gate_up_proj_bias": (experts, 2 * width),
        "mlp.experts.down_proj": (experts, width, hidden),
        "mlp.experts.down_proj_bias": (experts, hidden),
    }
    return {
        **linear("model.embed_tokens", config["vocab_size"], hidden),
        **{
            f"model.layers.{index}.{part}": shape
            for index in range(config["num_hidden_layers"])
            for part, shape in layer.items()
        },
        "model.norm.weight": (hidden,),
        **linear("lm_head", config["vocab_size"], hidden),
    }


def adjust(tensor, values):
    """Sinks that rival the sum of a window's scores, and a down projection that keeps the scale."""
    if tensor.endswith("sinks"):
        return 3 + 3 * values
    return values / 2 if tensor.endswith("down_proj") else values
