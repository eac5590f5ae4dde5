"""One valid call of every op, by keyword, with any number of tokens."""

import numpy as np

from paddle_moe.ops import reference
from tests.support.tensors import matrices, normal


def valid_calls(tokens=5):
    rng = np.random.default_rng(0)
    gate_up, down, weight, norm = (
        matrices(rng, 4, 12, 8),
        matrices(rng, 4, 8, 6),
        matrices(rng, 12, 8),
        normal(rng, 8),
    )
    x = normal(rng, tokens, 8)
    weights, ids = reference.route(normal(rng, tokens, 4), 2)
    weights = weights.astype(np.float32)
    offsets, row_tokens, token_rows = reference.dispatch(ids, 4)
    k = normal(rng, 1, tokens, 2, 8)
    ones = np.ones(tokens, np.float32)

    def latents():
        return {
            "q_rope": normal(rng, tokens, 12),
            "latent": x,
            "k_rope": normal(rng, tokens, 4),
            "cache": np.zeros((3, 1, 64, 12), np.float32),
            "block_tables": np.array([[2]]),
            "query_starts": np.array([0, tokens]),
            "lengths": np.array([tokens]),
            "rope": normal(rng, tokens, 4),
        }

    def slots():
        return {
            "query_starts": np.array([0, tokens]),
            "read_slots": np.array([1]),
            "write_slots": np.array([-1] * (tokens - 1) + [0]),
        }

    return {
        "linear": {
            "x": x,
            "weight": weight,
            "bias": normal(rng, 12),
            "activation": "silu",
            "gated": True,
        },
        "rms_norm": {"x": x, "weight": norm, "residual": -x, "x_scale": 0.5},
        "layer_norm": {"x": x, "weight": norm, "bias": -norm},
        "head_linear": {"x": normal(rng, tokens, 24), "weight": down},
        "qk_norm": {
            "qkv": x,
            "q_weight": norm[:2],
            "k_weight": norm[:3],
            "heads": 2,
            "kv_heads": 1,
        },
        "multiply": {"x": x, "factors": normal(rng, tokens, 12), "first_column": 3},
        "soft_cap": {"x": x, "cap": 0.5},
        "add_shared": {"routed": x, "shared": x * x, "gate": normal(rng, tokens, 1)},
        "quantize_fp8": {"x": x, "scales": ones / 8},
        "dequantize_fp8": {"codes": ids.astype(np.uint8), "scales": ones * 64},
        "embedding": {"ids": ids, "table": weight},
        "route": {"logits": x, "top_k": 3, "bias": norm},
        "dispatch": {"expert_ids": ids, "num_experts": 4, "expert_map": np.arange(4)},
        "token_ranks": {"expert_ids": ids, "expert_ranges": np.array([[0, 1], [1, 1], [1, 4]])},
        "grouped_matmul": {"x": x, "weight": gate_up, "offsets": offsets, "row_tokens": row_tokens},
        "transposed_matmul": {"x": x, "weight": down, "offsets": offsets, "row_tokens": row_tokens},
        "grouped_outer": {
            "left": x,
            "right": x * x,
            "offsets": offsets,
            "left_tokens": row_tokens,
            "right_tokens": row_tokens,
        },
        "activation_backward": {
            "sums": x,
            "y_gradient": -x,
            "row_weights": ones,
            "activation": "gelu",
        },
        "combine": {
            "rows": normal(rng, 2 * tokens, 8),
            "weights": weights,
            "token_rows": token_rows,
        },
        "fused_moe": {
            "x": x,
            "weights": weights,
            "expert_ids": ids,
            "gate_up": gate_up,
            "down": down,
        },
        "rope_table": {"positions": np.arange(tokens), "frequencies": np.abs(norm)},
        "attention": {
            "q": normal(rng, 1, tokens, 4, 8),
            "k": k,
            "v": -k,
            "lengths": np.array([tokens]),
        },
        "paged_attention": {
            "qkv": normal(rng, tokens, 60),
            "key_cache": np.zeros((3, 2, 64, 8), np.float32),
            "value_cache": np.zeros((3, 2, 64, 6), np.float32),
            "block_tables": np.array([[2]]),
            "query_starts": np.array([0, tokens]),
            "lengths": np.array([tokens]),
            "rope": normal(rng, tokens, 8),
            "sinks": norm[:4],
        },
        "latent_attention": {"q_latent": normal(rng, tokens, 24), **latents()},
        "select_keys": {
            "q": normal(rng, tokens, 24),
            "k": x,
            "weights": normal(rng, tokens, 3),
            "cache": np.zeros((3, 1, 64, 8), np.float32),
            "block_tables": np.array([[2]]),
            "query_starts": np.array([0, tokens]),
            "lengths": np.array([tokens]),
            "top_k": 3,
            "rope": normal(rng, tokens, 4),
        },
        "expanded_attention": {
            "q_nope": normal(rng, tokens, 15),
            "key_up": matrices(rng, 3, 8, 5),
            "value_up": matrices(rng, 3, 7, 8),
            **latents(),
        },
        "sample": {
            "logits": x,
            "temperature": ones,
            "top_k": np.full(tokens, 5),
            "top_p": ones * 0.9,
            "seeds": np.arange(2 * tokens).reshape(-1, 2),
            "repetition_penalty": ones * 2,
            "history": ids,
        },
        "causal_conv": {
            "x": x,
            "weight": weight[:4],
            "bias": norm,
            "state": np.ones((2, 3, 8), np.float32),
            **slots(),
        },
        "recurrence": {
            "x": normal(rng, tokens, 16),
            "gates": x,
            "a_log": norm[:2],
            "dt_bias": norm[2:4],
            "state": np.ones((2, 2, 3, 5), np.float32),
            **slots(),
            "rule": "delta",
            "skip": norm[4:6],
        },
        "gated_norm": {"x": x, "gate": -x, "weight": norm, "groups": 2},
    }
