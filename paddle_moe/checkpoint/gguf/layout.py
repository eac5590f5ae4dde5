"""Presents a GGUF file's tensors under Hugging Face's names, and undoes llama.cpp's reordering."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from paddle_moe.checkpoint.stored import StoredTensor
from paddle_moe.config import CheckpointError, Config

_MODEL_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_MLP = ("gate", "up", "down")
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "q_a", "q_b", "kv_b")},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in ("q", "k")},
    **{f"attn_{name}_norm": f"self_attn.{name}_layernorm" for name in ("q_a", "kv_a")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in _MLP},
    **{f"ffn_{name}_shexp": f"mlp.shared_experts.{name}_proj" for name in _MLP},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_IN_LAYER = re.compile(r"blk\.([0-9]{1,9})\.(.+)\.(weight|bias)")
_EXPERT_STACK = re.compile(r"ffn_(gate|up|down|gate_up)_exps")
# The first Mixtral files have a tensor for each expert.
_ONE_EXPERT = re.compile(r"ffn_(gate|up|down)\.([0-9]+)")
_EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
# For these, llama.cpp interleaves the two halves of each query and key head.
_INTERLEAVED_FAMILIES = ("llama", "mixtral", "granitemoe", "smollm3")
Named = Iterator[tuple[str, StoredTensor]]


def _projection_rows(config: Config) -> dict[str, int]:
    queries = config.count("num_attention_heads") * config.count("head_dim")
    keys = config.count("num_key_value_heads") * config.count("head_dim")
    return {"attn_q": queries, "attn_k": keys, "attn_v": keys}


def _split_qkv(tensor: StoredTensor, config: Config) -> Named:
    sizes, start = _projection_rows(config), 0
    tensor.expect_shape((sum(sizes.values()), *tensor.shape[1:][-1:]))
    for part, size in sizes.items():
        yield part, tensor.select(range(start, start + size))
        start += size


def _deinterleaved(part: str, tensor: StoredTensor, config: Config) -> StoredTensor:
    rows = _projection_rows(config)[part]
    tensor.expect_shape((rows, *tensor.shape[1:][-1:]))
    pairs = np.arange(rows).reshape(-1, config.count("head_dim") // 2, 2)
    return tensor.select(pairs.swapaxes(1, 2).ravel())


def _split_experts(projections: list[str], stack: StoredTensor, config: Config) -> Named:
    count = next((config.count(key) for key in _EXPERT_COUNT_KEYS if key in config), 0)
    if len(stack.shape) != 3 or stack.shape[0] != count or stack.shape[1] % len(projections):
        raise CheckpointError(
            f"{stack.path}: {stack.name} has shape {list(stack.shape)}, "
            f"but there are {count} experts"
        )
    size = stack.shape[1] // len(projections)
    for index in range(count * len(projections)):
        expert, projection = divmod(index, len(projections))
        own = stack.select(range(index * size, (index + 1) * size))
        yield f"mlp.experts.{expert}.{projections[projection]}_proj.weight", own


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


def _with_whole_kv_b(stored: dict[str, StoredTensor], config: Config) -> dict[str, StoredTensor]:
    tensors = dict(stored)
    for layer in range(config.count("num_hidden_layers")):
        keys, values, whole = (f"blk.{layer}.attn_{part}_b.weight" for part in ("k", "v", "kv"))
        if keys in tensors and values in tensors:
            halves = tensors.pop(keys), tensors.pop(values)
            if whole not in tensors:
                tensors[whole] = _joined_kv_b(*halves, config)
    return tensors


def _in_layer(part: str, kind: str, tensor: StoredTensor, config: Config) -> Named:
    if part == "attn_qkv":
        for own_part, own in _split_qkv(tensor, config):
            yield from _in_layer(own_part, kind, own, config)
    elif (stack := _EXPERT_STACK.fullmatch(part)) and kind == "weight":
        yield from _split_experts(stack[1].split("_"), tensor, config)
    elif expert := _ONE_EXPERT.fullmatch(part):
        yield f"mlp.experts.{expert[2]}.{expert[1]}_proj.{kind}", tensor
    elif part == "exp_probs_b":
        yield "mlp.gate.e_score_correction_bias", tensor
    else:
        if part in ("attn_q", "attn_k") and config.get("model_type") in _INTERLEAVED_FAMILIES:
            tensor = _deinterleaved(part, tensor, config)
        elif part == "ffn_gate_inp_shexp" and len(tensor.shape) == 1:
            tensor = replace(tensor.transpose(), shape=(1, *tensor.shape))
        yield f"{_LAYER_NAMES.get(part, part)}.{kind}", tensor


def _renamed(name: str, tensor: StoredTensor, config: Config) -> Named:
    """An unknown tensor is passed on, for the loader to refuse."""
    if layer := _IN_LAYER.fullmatch(name):
        for own_name, own in _in_layer(layer[2], layer[3], tensor, config):
            yield f"model.layers.{layer[1]}.{own_name}", own
    else:
        owner, dot, kind = name.partition(".")
        yield _MODEL_NAMES.get(owner, owner) + dot + kind, tensor


def in_hugging_face_layout(
    stored: dict[str, StoredTensor], config: Config
) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for stored_name, tensor in _with_whole_kv_b(stored, config).items():
        for name, view in _renamed(stored_name, tensor, config):
            if (other := tensors.setdefault(name, view)) is not view:
                raise CheckpointError(
                    f"{view.path}: {view.name} and {other.name} are the same weight"
                )
    return tensors
