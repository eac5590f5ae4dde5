"""A checkpoint's tensors as llama.cpp's converter names and arranges them."""

import re
from collections import defaultdict

import gguf
import numpy as np

from tests.support.gguf_metadata import ARCHITECTURES, head_dim, rope_settings


def _llama3_factors(config):
    rope, dim = rope_settings(config), head_dim(config)
    wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, dim, 2) / dim)
    turns = rope["original_max_position_embeddings"] / wavelengths
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return np.float32(1 / (kept + (1 - kept) / rope["factor"]))


def _rearranged(name, values, config):
    is_like_llama = ARCHITECTURES[config["model_type"]] in ("llama", "granitemoe", "smollm3")
    if is_like_llama and re.search(r"\.[qk]_proj\.", name):
        halves = values.reshape(-1, 2, head_dim(config) // 2, *values.shape[1:])
        return {name: halves.swapaxes(1, 2).reshape(values.shape)}
    if "kv_b_proj" in name:
        heads = values.reshape(config["num_attention_heads"], -1, values.shape[-1])
        keys, rest = np.split(heads, [config["qk_nope_head_dim"]], axis=1)
        return {name.replace("kv_b", "k_b"): keys.swapaxes(1, 2), name.replace("kv_b", "v_b"): rest}
    if "input_linear" in name:
        names = (f"mlp.experts.{part}_proj" for part in ("gate", "up"))
        names = (name.replace("block_sparse_moe.input_linear", new) for new in names)
        return dict(zip(names, np.split(values, 2, axis=1), strict=True))
    if name.endswith("e_score_correction_bias"):
        return {name.replace("_bias", ".bias"): values.ravel()}
    return {name: values.ravel() if "shared_expert_gate" in name else values}


def tensors(weights, config):
    stacks, tensors = defaultdict(list), {}
    for name, values in weights.items():
        if re.search(r"experts\.\d+\.", name):
            name = re.sub(r"model\.(.*)block_sparse_moe", r"\1feed_forward", name)
            stacks[re.sub(r"experts\.\d+\.", "experts.", name)].append(values)
        else:
            tensors |= _rearranged(name, values, config)
    tensors |= {name: np.stack(experts) for name, experts in stacks.items()}
    by_name = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
    # Qwen's own tables lack the dense layers that its config allows.
    own, dense = (
        gguf.get_tensor_name_map(by_name[name], config["num_hidden_layers"])
        for name in (ARCHITECTURES[config["model_type"]], "llama")
    )
    suffixes = ".weight", ".bias"
    tensors = {
        own.get_name(name, suffixes) or dense.get_name(name, suffixes): values
        for name, values in tensors.items()
    }
    if rope_settings(config)["rope_type"] == "llama3":
        tensors["rope_freqs.weight"] = _llama3_factors(config)
    return tensors
