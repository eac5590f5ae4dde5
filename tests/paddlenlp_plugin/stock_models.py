"""Tiny PaddleNLP models of odd sizes, and a NumPy float64 reference for the MoE ones."""

import numpy as np
from paddlenlp import transformers

from paddle_moe.ops import reference
from paddle_moe.ops.native import paddle

VOCABULARY, PAD, EOS = 53, 0, 2

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 60,
    "intermediate_size": 37,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
    "rms_norm_eps": 0.02,
    "rope_theta": 300.0,
    "pad_token_id": PAD,
    "bos_token_id": 1,
    "eos_token_id": EOS,
}
_FAMILIES = {
    "Llama": {},
    "Qwen2": {},
    "Mixtral": {"num_local_experts": 5, "num_experts_per_tok": 2},
    "Qwen2Moe": {
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 19,
        "shared_expert_intermediate_size": 23,
    },
}


def build(family, head="ForCausalLM", seed=0, **options):
    config = getattr(transformers, f"{family}Config")(**_COMMON | _FAMILIES[family] | options)
    model = getattr(transformers, family + head)(config)
    rng = np.random.default_rng(seed)
    for name, parameter in model.named_parameters():
        values = rng.standard_normal(parameter.shape)
        if "norm" in name:
            values = 1 + 0.3 * values
        elif "embed" not in name:
            values /= np.sqrt(len(values))
        parameter.set_value(paddle.to_tensor(values).astype(parameter.dtype))
    model.eval()
    return model


def arrays(state):
    return {name: tensor.numpy() for name, tensor in state.items()}


def moe_forward(config, state, ids):
    """(logits, each layer's router logits) for one sequence without padding."""
    is_mixtral = config.model_type == "mixtral"
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    head_dim, count = config.hidden_size // heads, len(ids)
    angles = np.outer(
        np.arange(count), config.rope_theta ** -(np.arange(0, head_dim, 2) / head_dim)
    )
    activation = {"gelu_new": "gelu_tanh"}.get(config.hidden_act, config.hidden_act)
    window = (is_mixtral and config.sliding_window) or count
    values = {
        name.removeprefix(f"{config.model_type}."): array.astype(np.float64)
        for name, array in state.items()
    }

    def linear(x, name):
        return x @ values[f"{name}.weight"] + values.get(f"{name}.bias", 0)

    def norm(x, name):
        return reference.rms_norm(x, values[f"{name}.weight"], config.rms_norm_eps)

    def rotate(x):
        rotated = (x[..., : head_dim // 2] + 1j * x[..., head_dim // 2 :]) * np.exp(
            1j * angles[:, None]
        )
        return np.concatenate([rotated.real, rotated.imag], -1)

    def attention(x, name):
        if f"{name}.qkv_proj.weight" in values:
            groups = linear(x, f"{name}.qkv_proj").reshape(count, kv_heads, -1, head_dim)
            parts = groups[:, :, :-2], groups[:, :, -2], groups[:, :, -1]
        else:
            parts = [linear(x, f"{name}.{part}_proj") for part in "qkv"]
        q, k, v = (part.reshape(1, count, -1, head_dim) for part in parts)
        q, k = rotate(q), rotate(k)
        seen = [slice(max(0, end - window), end) for end in range(1, count + 1)]
        rows = [reference.attention(q[:, [s.stop - 1]], k[:, s], v[:, s]) for s in seen]
        return linear(np.reshape(rows, (count, -1)), f"{name}.o_proj")

    def mlp(x, name):
        inner = ["w1", "w3"] if is_mixtral else ["gate_proj", "up_proj"]
        if f"{name}.gate_up_fused_proj.weight" in values:
            inner = ["gate_up_fused_proj"]
        gate_up = np.concatenate([values[f"{name}.{part}.weight"].T for part in inner])
        hidden = reference.linear(x, gate_up, activation=activation, gated=True)
        return linear(hidden, f"{name}.{'w2' if is_mixtral else 'down_proj'}")

    x, routers = values["embed_tokens.weight"][ids], []
    for index in range(config.num_hidden_layers):
        layer = f"layers.{index}"
        block = f"{layer}.{'block_sparse_moe' if is_mixtral else 'mlp'}"
        x = x + attention(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn")
        normed = norm(x, f"{layer}.post_attention_layernorm")
        routers.append(linear(normed, f"{block}.gate"))
        weights, chosen = reference.route(
            routers[-1], config.num_experts_per_tok, renormalize=is_mixtral or config.norm_topk_prob
        )
        for expert in np.unique(chosen):
            weight = (weights * (chosen == expert)).sum(-1, keepdims=True)
            x = x + weight * mlp(normed, f"{block}.experts.{expert}")
        if not is_mixtral:
            share = 1 / (1 + np.exp(-linear(normed, f"{block}.shared_expert_gate")))
            x = x + share * mlp(normed, f"{block}.shared_expert")
    return linear(norm(x, "norm"), "lm_head"), routers
