"""A checkpoint's tensors as llama.cpp's converter names and arranges them."""

import re
from collections import defaultdict

import gguf
import numpy as np

from paddle_moe.checkpoint.text_model import without_towers
from tests.support.gguf_metadata import architecture_of, head_dim, rope_settings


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
    if rope["rope_type"] == "proportional":
        pairs = config["global_head_dim"] // 2
        turns = np.arange(pairs) < int(pairs * rope["partial_rotary_factor"])
        return {"rope_freqs.weight": np.float32(np.where(turns, 1, 1e30))}
    return {"rope_freqs.weight": _llama3_factors(config)} if rope["rope_type"] == "llama3" else {}


def _gpt_oss_experts(name, values, config):
    """Its stacks are transposed, and the outputs of gate and up alternate."""
    is_bias = name.endswith("_bias")
    name = name.replace("_bias", ".bias") if is_bias else name
    values = values if is_bias else values.swapaxes(1, 2)
    if "gate_up" not in name:
        return {name: values}
    return {name.replace("gate_up", part): values[:, i::2] for i, part in enumerate(("gate", "up"))}


def _interleaved_heads(name, values, config):
    halves = values.reshape(-1, 2, head_dim(config) // 2, *values.shape[1:])
    return {name: halves.swapaxes(1, 2).reshape(values.shape)}


def _kv_b_halves(name, values, config):
    heads = values.reshape(config["num_attention_heads"], -1, values.shape[-1])
    keys, rest = np.split(heads, [config["qk_nope_head_dim"]], axis=1)
    return {name.replace("kv_b", "k_b"): keys.swapaxes(1, 2), name.replace("kv_b", "v_b"): rest}


def _gate_and_up(name, values, config):
    names = (name.replace("gate_up", part) for part in ("gate", "up"))
    return dict(zip(names, np.split(values, 2, axis=-2), strict=True))


def _granite_mlp(name, values, config):
    shared = "mlp.shared_experts" if config["num_local_experts"] else "mlp"
    name = name.replace("shared_mlp", shared).replace("block_sparse_moe", "mlp.experts")
    return {
        name.replace("input_linear", "gate_up_proj").replace("output_linear", "down_proj"): values
    }


def _tiled_value_heads(name, values, config):
    axis, key_heads = int("out_proj" in name), config["linear_num_key_heads"]
    size = 1 if re.search(r"A_log|dt_bias|_[ab]\.", name) else config["linear_value_head_dim"]
    channels = config["linear_num_value_heads"] * size
    before, heads = np.split(values.swapaxes(0, axis), [values.shape[axis] - channels])
    tiled = heads.reshape(key_heads, -1, size, *heads.shape[1:]).swapaxes(0, 1).reshape(heads.shape)
    return {name: np.concatenate([before, tiled]).swapaxes(0, axis)}


def _qkv_and_z(name, values, config):
    heads = values.reshape(config["linear_num_key_heads"], -1, values.shape[-1])
    size = config["linear_key_head_dim"]
    parts = np.split(heads, [size, 2 * size, size + heads.shape[1] // 2], axis=1)
    *qkv, z = (np.concatenate(part) for part in parts)
    layer = name.split(".")[2]
    return {f"blk.{layer}.attn_qkv": np.concatenate(qkv), f"blk.{layer}.attn_gate": z}


def _mamba_norm(name, values, config):
    return {name: values.reshape(config.get("n_groups") or config["mamba_n_groups"], -1)}


def _changed(function):
    return lambda name, values, _: {name: function(values)}


def _renamed(old, new):
    return lambda name, values, _: {re.sub(old, new, name): values}


_MAMBA = "nemotron|granitehybrid"
# Each step applies to the architectures and the tensors whose names match its two patterns.
_STEPS = [
    ("gpt-oss", r"\.experts\.", _gpt_oss_experts),
    ("llama|granite|smollm3|nemotron", r"\.[qk]_proj\.", _interleaved_heads),
    ("granite", "put_linear", _granite_mlp),
    ("granite|qwen", "gate_up_proj", _gate_and_up),
    ("", "kv_b_proj", _kv_b_halves),
    ("", "e_score_correction|shared_expert_gate", _changed(np.ravel)),
    ("", "", _renamed("e_score_correction_bias", "e_score_correction.bias")),
    ("", "A_log", _changed(lambda values: -np.exp(np.float32(values)))),
    ("", r"conv1d\.weight", _changed(np.squeeze)),
    (
        "qwen35|qwen3next|gemma3",
        r"(?<!linear_attn\.)norm\.weight",
        _changed(lambda w: np.float32(w) + 1),
    ),
    ("qwen35", r"linear_attn\.(?!norm)", _tiled_value_heads),
    ("qwen3next", "in_proj_qkvz", _qkv_and_z),
    (_MAMBA, r"\.(A_log|D)$", _changed(lambda values: values[:, None])),
    (_MAMBA, r"(mixer|mamba)\.norm", _mamba_norm),
    ("gemma4", "", _renamed(r"model\.layers(.*)router\.scale", r"blk\1ffn_gate_inp.scale")),
    ("gemma4", "", _renamed(r"model\.layers(.*)router\.per_expert_", r"blk\1ffn_down_exps.")),
    ("", "", _renamed("dt_bias", "dt_proj.bias")),
    ("", "", _renamed(r"(?<!\.weight)(?<!\.bias)(?<!\.scale)(?<!A_log)(?<!\.D)$", ".weight")),
]


def _with_stacked_experts(weights):
    stacks, tensors = defaultdict(list), {}
    for name, values in weights.items():
        name = name.replace("language_model.", "")
        if re.search(r"experts\.\d+\.", name):
            name = re.sub(r"model\.(.*)block_sparse_moe", r"\1feed_forward", name)
            name = re.sub(r"backbone\.(.*)mixer", r"model.\1mlp", name)
            stacks[re.sub(r"experts\.\d+\.", "experts.", name)].append(values)
        elif not name.startswith("mtp."):
            tensors[name] = values
    return tensors | {name: np.stack(experts) for name, experts in stacks.items()}


def tensors(weights, config):
    architecture, tensors = architecture_of(config), _with_stacked_experts(without_towers(weights))
    for architectures, names, step in _STEPS:
        if re.match(architectures, architecture):
            for name in filter(re.compile(names).search, list(tensors)):
                tensors |= step(name, tensors.pop(name), config)
    by_name = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
    by_name.setdefault("deepseek32", by_name["glm-dsa"])  # gguf 0.19 lacks it
    # Qwen's own tables lack the dense layers that its config allows.
    own, dense = (
        gguf.get_tensor_name_map(by_name[name], config["num_hidden_layers"])
        for name in (architecture, "llama")
    )
    suffixes = ".weight", ".bias", ".scale"
    tensors = {
        own.get_name(name, suffixes) or dense.get_name(name, suffixes): values
        for name, values in tensors.items()
    }
    return tensors | _rope_tensors(config)
