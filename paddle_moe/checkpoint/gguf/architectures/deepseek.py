"""DeepSeek, and the architectures that have its routing or its latent attention."""

import numpy as np

from paddle_moe.checkpoint.gguf.layout import Architecture
from paddle_moe.checkpoint.gguf.model_config import (
    Model,
    Values,
    expert_size,
    read_attention,
    read_experts,
    read_rope,
    shared_expert_size,
)
from paddle_moe.checkpoint.gguf.transforms import Tensors
from paddle_moe.checkpoint.stored import StoredTensor
from paddle_moe.config import Config

_GATING_FUNCTIONS = {1: "softmax", 2: "sigmoid"}


def read_deepseek_experts(model: Model) -> Values:
    has_bias, size = model.has("exp_probs_b.bias"), expert_size(model)
    model.require("expert_gating_func", 0, *_GATING_FUNCTIONS)
    usual_scores = "sigmoid" if has_bias else "softmax"
    groups = model.count("expert_group_count", 0, minimum=0) or 1
    return read_experts(model, "n_routed_experts") | {
        "moe_intermediate_size": size,
        "n_shared_experts": shared_expert_size(model) // size,
        "first_k_dense_replace": model.count("leading_dense_block_count", 0, minimum=0),
        "scoring_func": _GATING_FUNCTIONS.get(model.get("expert_gating_func"), usual_scores),
        "topk_method": "noaux_tc" if has_bias else "group_limited_greedy",
        "n_group": groups,
        "topk_group": model.count("expert_group_used_count", 0, minimum=0) or groups,
        "norm_topk_prob": model.flag("expert_weights_norm", False),
        "routed_scaling_factor": model.get("expert_weights_scale") or 1.0,
        "num_nextn_predict_layers": 0,
    }


def _deepseek2(model: Model) -> Values:
    # In newer files the keys without "_mla" describe the latent cache instead of a head.
    suffix = "_mla" if "attention.key_length_mla" in model else ""
    model.ignore("attention.head_count_kv", "attention.key_length", "attention.value_length")
    rope_dim, values = model.count("rope.dimension_count"), read_deepseek_experts(model)
    if multiplier := model.get(key := "rope.scaling.yarn_log_multiplier"):
        # The file has only mscale_all_dim. In DeepSeek's and Kimi's models mscale equals it.
        mscale = round(10 * model.number(key, multiplier), 6)
        if scaling := read_rope(model).get("rope_scaling"):
            values["rope_scaling"] = scaling | {"mscale": mscale, "mscale_all_dim": mscale}
    # A config may list its dense layers, and then the converter's count of them can be wrong.
    dense = model.layers_with("ffn_down.weight")
    values["mlp_layer_types"] = [
        "dense" if i in dense else "sparse" for i in range(model.layer_count)
    ]
    is_v3 = values["topk_method"] == "noaux_tc" or values["norm_topk_prob"]
    return {
        "model_type": "deepseek_v3" if is_v3 else "deepseek_v2",
        "q_lora_rank": model.get("attention.q_lora_rank") or None,
        "kv_lora_rank": model.count("attention.kv_lora_rank"),
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": model.count(f"attention.key_length{suffix}") - rope_dim,
        "v_head_dim": model.count(f"attention.value_length{suffix}"),
        "attention_bias": model.has("attn_output.bias"),
        **values,
    }


def _with_indexer(model: Model) -> Values:
    return _deepseek2(model) | {
        "index_n_heads": model.count("attention.indexer.head_count"),
        "index_head_dim": model.count("attention.indexer.key_length"),
        "index_topk": model.count("attention.indexer.top_k"),
    }


def _deepseek32(model: Model) -> Values:
    return _with_indexer(model) | {"model_type": "deepseek_v32"}


def _glm_dsa(model: Model) -> Values:
    has_own = model.for_each_layer(key := "attention.indexer.types", 1)
    # The first files of GLM-5.2 lack the key, and llama.cpp knows them by their context.
    if key not in model and model.count("context_length") >= 1 << 20:
        has_own = [index < 2 or index % 4 == 2 for index in range(model.layer_count)]
    kinds = ["full" if own else "shared" for own in has_own]
    return _with_indexer(model) | {"model_type": "glm_moe_dsa", "indexer_types": kinds}


def _glm4moe(model: Model) -> Values:
    return {
        "model_type": "glm4_moe",
        **read_attention(model, partial_rope=True),
        **read_deepseek_experts(model),
        "use_qk_norm": model.has("attn_q_norm.weight"),
    }


def _joined_kv_b(keys: StoredTensor, values: StoredTensor, config: Config) -> StoredTensor:
    """Latent attention's up-projection, from the halves that llama.cpp stores. The keys' half is
    transposed, so its blocks run across rows, and the result cannot stay quantised."""
    heads, latent = config.count("num_attention_heads"), config.count("kv_lora_rank")
    key_dim, value_dim = config.count("qk_nope_head_dim"), config.count("v_head_dim")
    keys.expect_shape((heads, latent, key_dim))
    values.expect_shape((heads, value_dim, latent))
    dtype = keys.dtype if keys.dtype == values.dtype and not keys.encoding else "float32"
    head_rows = key_dim + value_dim

    def read_block(rows: range, columns: range) -> np.ndarray:
        first, stop = rows.start // head_rows, -(-rows.stop // head_rows)
        key_part = keys.select(range(first * latent, stop * latent)).read()
        value_part = values.select(range(first * value_dim, stop * value_dim)).read()
        halves = (
            key_part.astype(dtype).reshape(-1, latent, key_dim).swapaxes(1, 2),
            value_part.astype(dtype).reshape(-1, value_dim, latent),
        )
        joined = np.concatenate(halves, axis=1).reshape(-1, latent)
        return joined[rows.start - first * head_rows :][: len(rows), columns.start : columns.stop]

    return StoredTensor(keys.name, keys.path, (heads * head_rows, latent), dtype, read_block)


def _with_whole_kv_b(stored: Tensors, config: Config) -> Tensors:
    tensors = dict(stored)
    for layer in range(config.count("num_hidden_layers")):
        keys, values, whole = (f"blk.{layer}.attn_{part}_b.weight" for part in ("k", "v", "kv"))
        if keys in tensors and values in tensors:
            halves = tensors.pop(keys), tensors.pop(values)
            if whole not in tensors:
                tensors[whole] = _joined_kv_b(*halves, config)
    return tensors


_INDEXER_NAMES = {
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
}
ARCHITECTURES = {
    "deepseek2": Architecture(_deepseek2, [_with_whole_kv_b]),
    "deepseek32": Architecture(_deepseek32, [_with_whole_kv_b], _INDEXER_NAMES),
    "glm-dsa": Architecture(_glm_dsa, [_with_whole_kv_b], _INDEXER_NAMES),
    "glm4moe": Architecture(_glm4moe),
}
