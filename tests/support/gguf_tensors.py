"""A checkpoint's tensors as llama.cpp's converter names and arranges them."""

import re
from collections import defaultdict

import gguf
import numpy as np

from paddle_moe.checkpoint.text_model import without_towers
from tests.support.gguf_metadata import ARCHITECTURES, head_dim, rope_settings


def _llama3_factors(config):
    rope, dim = rope_settings(config), head_dim(config)
    wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, dim, 2) / dim)
    turns = rope["original_max_position_embeddings"] / wavelengths
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return np.float32(1 / (kept + (1 - kept) / rope["factor"]))


def _rope_tensors(config):
    rope = rope_settings(config)
    if rope["rope_type"] == "longrope":
        kinds = "long", "short"
        return {f"rope_factors_{kind}.weight": np.float32(rope[f"{kind}_factor"]) for kind in kinds}
    return {"rope_freqs.weight": _llama3_factors(config)} if rope["rope_type"] == "llama3" else {}


def _gpt_oss_experts(name, values):
    """Its stacks are transposed, and the outputs of gate and up alternate."""
    is_bias = name.endswith("_bias")
    name = name.replace("_bias", ".bias") if is_bias else f"{name}.weight"
    values = values if is_bias else values.swapaxes(1, 2)
    if "gate_up" not in name:
        return {name: values}
    return {name.replace("gate_up", part): values[:, i::2] for i, part in enumerate(("gate", "up"))}


def _rearranged(name, values, config):
    if config["model_type"] == "gpt_oss" and ".experts." in name:
        return _gpt_oss_experts(name, values)
    if name.endswith("sinks"):
        return {f"{name}.weight": values}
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
    for name, values in without_towers(weights).items():
        name = name.replace("language_model.", "")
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
    return tensors | _rope_tensors(config)
