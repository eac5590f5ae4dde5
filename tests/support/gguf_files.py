"""Writes tiny GGUF files in the layout of llama.cpp's converter, with the gguf package."""

import re
from collections import defaultdict
from functools import cache
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType, TokenType
from tokenizers import pre_tokenizers

from tests.support import tiny_models

ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), "llama"),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), "deepseek2"),
    **{name: name for name in ("qwen2", "qwen3", "olmoe", "granitemoe", "smollm3", "ernie4_5")},
    **{name: name.replace("_", "") for name in ("qwen2_moe", "qwen3_moe", "glm4_moe")},
    "ernie4_5_moe": "ernie4_5-moe",
}
_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "head_dim": "attention.key_length",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "moe_intermediate_size": "expert_feed_forward_length",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    **dict.fromkeys(("n_shared_experts", "moe_num_shared_experts"), "expert_shared_count"),
    **dict.fromkeys(("num_experts_per_tok", "moe_k"), "expert_used_count"),
    **dict.fromkeys(
        ("first_k_dense_replace", "moe_layer_start_index"), "leading_dense_block_count"
    ),
    **dict.fromkeys(
        ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"), "expert_count"
    ),
}
_ROPE_KEYS = {
    "rope_theta": "rope.freq_base",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "attention_factor": "rope.scaling.yarn_attn_factor",
}
_DEFAULT_THETA = {"mixtral": 1e6, "smollm3": 2e6, "ernie4_5": 5e5, "ernie4_5_moe": 5e5}
# The tiny models' tokenizer, and two merges, because a GGUF file cannot have none.
VOCABULARY = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": [
        *sorted(pre_tokenizers.ByteLevel.alphabet()),
        *("<s>", "</s>", "<turn>", "qq", "zz"),
    ],
    "tokenizer.ggml.token_type": [1] * 256 + [int(TokenType.CONTROL)] * 3 + [1] * 2,
    "tokenizer.ggml.merges": ["q q", "z z"],
    "tokenizer.ggml.bos_token_id": tiny_models.BOS,
    "tokenizer.ggml.eos_token_id": tiny_models.EOS,
    "tokenizer.ggml.add_bos_token": True,
    "tokenizer.chat_template": tiny_models.CHAT_TEMPLATE,
}


class Blocks(NamedTuple):
    data: np.ndarray
    kind: GGMLQuantizationType

    def values(self):
        return gguf.dequantize(self.data, self.kind)


@cache
def _block_pool(kind, lowest, highest):
    size = gguf.GGML_QUANT_SIZES[kind][1]
    pool = np.random.default_rng(int(kind)).integers(256, size=(4000, size), dtype=np.uint8)
    if kind == GGMLQuantizationType.NVFP4:  # its unsigned scales have a NaN that gguf reads as 0
        pool[:, :4] %= 127 if highest > 1 else 24
    if kind == GGMLQuantizationType.MXFP4:  # likewise for the last exponent
        pool[:, 0] %= 255
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(pool, kind)).max(axis=1)
    return pool[(lowest <= largest) & (largest <= highest)]


def random_blocks(type_name, shape, seed=0, largest=(0, 1e38)):
    """Random bytes. Each block's largest magnitude is in the range `largest`."""
    kind = GGMLQuantizationType[type_name]
    pool, counts = _block_pool(kind, *largest), shape[-1] // gguf.GGML_QUANT_SIZES[kind][0]
    chosen = np.random.default_rng(seed).integers(len(pool), size=(*shape[:-1], counts))
    return Blocks(pool[chosen].reshape(*shape[:-1], -1), kind)


def _rope(config):
    theta = config.get("rope_theta", _DEFAULT_THETA.get(config["model_type"], 1e4))
    rope = {"rope_theta": theta} | (config.get("rope_scaling") or config.get("rope_parameters", {}))
    return rope | {"rope_type": rope.get("rope_type", rope.get("type"))}


def _head_dim(config):
    return config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])


def _metadata(config):
    family, rope = config["model_type"], _rope(config)
    values = {key: config[name] for name, key in _KEYS.items() if config.get(name) is not None}
    values |= {"rope.freq_base": rope["rope_theta"], "rope.dimension_count": _head_dim(config)}
    if rope["rope_type"] in ("linear", "yarn"):
        values |= {key: rope[name] for name, key in _ROPE_KEYS.items() if name in rope}
        values["rope.scaling.type"] = rope["rope_type"]
    if family in ("deepseek_v3", "glm4_moe"):
        values["expert_gating_func"] = int(gguf.ExpertGatingFuncType.SIGMOID)
        values["expert_weights_norm"] = config.get("norm_topk_prob", True)
    if family == "glm4_moe":
        fraction = rope.get("partial_rotary_factor", 0.5)
        values["rope.dimension_count"] = int(_head_dim(config) * fraction)
    if family.startswith("deepseek"):
        values |= {
            "attention.head_count_kv": 1,
            "attention.key_length": config["kv_lora_rank"] + config["qk_rope_head_dim"],
            "attention.value_length": config["kv_lora_rank"],
            "attention.key_length_mla": config["qk_nope_head_dim"] + config["qk_rope_head_dim"],
            "attention.value_length_mla": config["v_head_dim"],
            "rope.dimension_count": config["qk_rope_head_dim"],
            "rope.scaling.yarn_log_multiplier": 0.1 * rope["mscale_all_dim"],
        }
    architecture = ARCHITECTURES[family]
    own = {f"{architecture}.{key}": value for key, value in values.items()}
    return {"general.architecture": architecture, **own, **VOCABULARY}


def _llama3_factors(config):
    rope, dim = _rope(config), _head_dim(config)
    wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, dim, 2) / dim)
    turns = rope["original_max_position_embeddings"] / wavelengths
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return np.float32(1 / (kept + (1 - kept) / rope["factor"]))


def _rearranged(name, values, config):
    is_like_llama = ARCHITECTURES[config["model_type"]] in ("llama", "granitemoe", "smollm3")
    if is_like_llama and re.search(r"\.[qk]_proj\.", name):
        halves = values.reshape(-1, 2, _head_dim(config) // 2, *values.shape[1:])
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


def _tensors(weights, config):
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
    if _rope(config)["rope_type"] == "llama3":
        tensors["rope_freqs.weight"] = _llama3_factors(config)
    return tensors


def convert(name, changes=None):
    """The metadata and the tensors of a tiny model, whose config may be changed."""
    config = tiny_models.CONFIGS[name] | (changes or {})
    return _metadata(config), _tensors(tiny_models.weights(name, changes), config)


def write(path, metadata, tensors, tensors_per_part=0):
    """A value of None is left out. Returns the path, or that of the first part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {key: value for key, value in metadata.items() if value is not None}
    architecture = metadata.pop("general.architecture")
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_part)
    if alignment := metadata.pop("general.alignment", None):
        writer.add_custom_alignment(alignment)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        if isinstance(values, Blocks):
            writer.add_tensor(name, values.data, raw_dtype=values.kind)
        elif values is not None and values.dtype == "bfloat16":
            data = np.ascontiguousarray(values).view(np.uint8)
            writer.add_tensor(name, data, raw_dtype=GGMLQuantizationType.BF16)
        elif values is not None:
            writer.add_tensor(name, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]
