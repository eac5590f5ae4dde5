"""A GGUF file's metadata as the config.json of a family in the zoo.

What the metadata does not record, such as biases and tied embeddings, follows from the tensors.
"""

from collections.abc import Callable
from typing import Any

from paddle_moe.checkpoint.gguf.data import FLOAT_TYPES, open_entries
from paddle_moe.checkpoint.gguf.header import Header
from paddle_moe.config import CheckpointError, Config
from paddle_moe.decoder.rope import FREQUENCY_FACTORS

ARCHITECTURE_KEY = "general.architecture"
ROPE_FACTORS_TENSOR = "rope_freqs.weight"
_EMBEDDING = "token_embd.weight"
_GATING_FUNCTIONS = {1: "softmax", 2: "sigmoid"}
# These are only descriptive, or repeat what a tensor's shape says.
_IGNORED_KEYS = ("vocab_size", "rope.scaling.finetuned", "rope.scaling.original_context_length")
# Unless an architecture reads these, they must have a value that changes nothing.
_ONE_IS_NEUTRAL = (
    *("attention.causal", "expert_group_count", "expert_group_used_count"),
    *("expert_weights_scale", "expert_gating_func"),
    *("rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor"),
)
Values = dict[str, Any]


class _Model(Config):
    """The architecture's own keys, without their prefix. It notes which of them have been read."""

    def __init__(self, header: Header, architecture: str) -> None:
        self._prefix, self.tensors = f"{architecture}.", header.tensors
        own = {
            key.removeprefix(self._prefix): value
            for key, value in header.metadata.items()
            if key.startswith(self._prefix)
        }
        super().__init__(own, header.metadata.origin)
        self._read = set(_IGNORED_KEYS)

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return super().get(key, default)

    def refuse(self, key: str, reason: str) -> CheckpointError:
        return super().refuse(self._prefix + key, reason)

    def ignore(self, *keys: str) -> None:
        self._read.update(keys)

    def refuse_unread_keys(self) -> None:
        """Zero, false and an empty list mean that a feature is off."""
        for key, value in self.items():
            is_neutral = value == 1 if key in _ONE_IS_NEUTRAL else not value
            is_unset = value == 0 and key.startswith("expert_")
            if key not in self._read and not is_neutral and not is_unset:
                raise self.refuse(key, f"{value!r} is not supported")

    @property
    def layer_count(self) -> int:
        """Without the multi-token-prediction layers at the end."""
        blocks = self.count("block_count", limit=4096)
        return blocks - self.count("nextn_predict_layers", 0, minimum=0, limit=blocks - 1)

    def layers_with(self, tensor: str) -> list[int]:
        return [i for i in range(self.layer_count) if f"blk.{i}.{tensor}" in self.tensors]

    def has(self, *tensors: str) -> bool:
        return any(map(self.layers_with, tensors))

    def columns(self, tensor: str) -> int:
        """Of the first layer that has this tensor, or 0 if none has."""
        layers = self.layers_with(tensor)
        return self.tensors[f"blk.{layers[0]}.{tensor}"].shape[-1] if layers else 0


def _yarn(model: _Model) -> Values:
    trained = model.count("rope.scaling.original_context_length", model.get("context_length"))
    scaling: Values = {"original_max_position_embeddings": trained}
    for name in ("beta_fast", "beta_slow"):
        if (key := f"rope.scaling.yarn_{name}") in model:
            scaling[name] = model.number(key)
    # The converter stores `attention_factor` here, but also vLLM's `attn_factor`. That one is a
    # correction below 1, which neither transformers nor llama.cpp applies.
    if (key := "rope.scaling.yarn_attn_factor") in model and model.number(key) >= 1:
        scaling["attention_factor"] = model.number(key)
    return scaling


def _rope(model: _Model) -> Values:
    values: Values = {"rope_theta": model.number("rope.freq_base", 10000.0)}
    kind = model.choice("rope.scaling.type", ("none", "linear", "yarn"), "linear")
    key = "rope.scaling.factor" if "rope.scaling.factor" in model else "rope.scale_linear"
    if model.get(key) and kind != "none":
        scaling = {"rope_type": kind, "type": kind, "factor": model.number(key)}
        values["rope_scaling"] = scaling | (_yarn(model) if kind == "yarn" else {})
    if entry := model.tensors.get(ROPE_FACTORS_TENSOR):
        with open_entries([entry]) as tensors:
            tensors[entry.name].expect_shape((model.count("rope.dimension_count") // 2,))
            values[FREQUENCY_FACTORS] = tensors[entry.name].read().astype(float).tolist()
    return values


def _decoder(model: _Model) -> Values:
    if not (embedding := model.tensors.get(_EMBEDDING)):
        raise CheckpointError(f"{model.origin} lacks the tensor {_EMBEDDING}")
    return {
        "vocab_size": embedding.shape[0],
        "hidden_size": model.count("embedding_length"),
        "intermediate_size": model.count("feed_forward_length"),
        "num_hidden_layers": model.layer_count,
        "num_attention_heads": model.count("attention.head_count"),
        "max_position_embeddings": model.count("context_length", limit=1 << 30),
        "rms_norm_eps": model.number("attention.layer_norm_rms_epsilon"),
        "hidden_act": "silu",
        "tie_word_embeddings": "output.weight" not in model.tensors,
        "dtype": FLOAT_TYPES.get(embedding.type_id, "float16"),
        **_rope(model),
    }


def _attention(model: _Model, *, partial_rope: bool = False) -> Values:
    heads = model.count("attention.head_count")
    head_dim = model.count("attention.key_length", model.count("embedding_length") // heads)
    model.require("attention.value_length", head_dim)
    rotated = model.count("rope.dimension_count", head_dim)
    if not partial_rope:
        model.require("rope.dimension_count", head_dim)
    return {
        "num_key_value_heads": model.count("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "attention_bias": model.has("attn_q.bias", "attn_qkv.bias"),
    } | ({"partial_rotary_factor": rotated / head_dim} if partial_rope else {})


def _experts(model: _Model, count_name: str, top_k_name: str = "num_experts_per_tok") -> Values:
    return {count_name: model.count("expert_count"), top_k_name: model.count("expert_used_count")}


def _expert_size(model: _Model) -> int:
    return model.count("expert_feed_forward_length", model.columns("ffn_down_exps.weight") or None)


def _shared_expert_size(model: _Model) -> int:
    # Older files lack these keys, and ERNIE's converter miscalculates the length.
    model.ignore("expert_shared_count", "expert_shared_feed_forward_length")
    return model.columns("ffn_down_shexp.weight")


def _smollm3(model: _Model) -> Values:
    values = {"mlp_bias": model.has("ffn_up.bias"), "no_rope_layer_interval": 4}
    return {"model_type": "smollm3", **_attention(model), **values}


def _llama(model: _Model) -> Values:
    if model.get("expert_count"):
        experts = _experts(model, "num_local_experts")
        return {"model_type": "mixtral", **_attention(model), **experts}
    return {"model_type": "llama", **_attention(model), "mlp_bias": model.has("ffn_up.bias")}


def _granitemoe(model: _Model) -> Values:
    attention = _attention(model)
    return {
        "model_type": "granitemoe",
        **attention,
        **_experts(model, "num_local_experts"),
        "attention_multiplier": model.number("attention.scale", attention["head_dim"] ** -0.5),
        "embedding_multiplier": model.number("embedding_scale", 1),
        "residual_multiplier": model.number("residual_scale", 1),
        "logits_scaling": model.number("logit_scale", 1),
    }


def _qwen2(model: _Model) -> Values:
    return {"model_type": "qwen2", **_attention(model)}


def _qwen3(model: _Model) -> Values:
    return {"model_type": "qwen3", **_attention(model)}


def _qwen_experts(model: _Model) -> Values:
    return _experts(model, "num_experts") | {
        "moe_intermediate_size": _expert_size(model),
        "mlp_only_layers": model.layers_with("ffn_down.weight"),
    }


def _qwen2moe(model: _Model) -> Values:
    attention = _attention(model)
    return {
        "model_type": "qwen2_moe",
        **attention,
        **_qwen_experts(model),
        "qkv_bias": attention["attention_bias"],
        "norm_topk_prob": model.flag("expert_weights_norm", False),
        "shared_expert_intermediate_size": _shared_expert_size(model),
    }


def _qwen3moe(model: _Model) -> Values:
    values = {"norm_topk_prob": model.flag("expert_weights_norm", True)}
    # Some converters write a size for the shared expert that this family does not have.
    model.ignore("expert_shared_feed_forward_length")
    return {"model_type": "qwen3_moe", **_attention(model), **_qwen_experts(model), **values}


def _olmoe(model: _Model) -> Values:
    values = {"norm_topk_prob": model.flag("expert_weights_norm", False)}
    return {"model_type": "olmoe", **_attention(model), **_experts(model, "num_experts"), **values}


def _deepseek_experts(model: _Model) -> Values:
    has_bias, size = model.has("exp_probs_b.bias"), _expert_size(model)
    model.require("expert_gating_func", 0, *_GATING_FUNCTIONS)
    usual_scores = "sigmoid" if has_bias else "softmax"
    groups = model.count("expert_group_count", 0, minimum=0) or 1
    return _experts(model, "n_routed_experts") | {
        "moe_intermediate_size": size,
        "n_shared_experts": _shared_expert_size(model) // size,
        "first_k_dense_replace": model.count("leading_dense_block_count", 0, minimum=0),
        "scoring_func": _GATING_FUNCTIONS.get(model.get("expert_gating_func"), usual_scores),
        "topk_method": "noaux_tc" if has_bias else "group_limited_greedy",
        "n_group": groups,
        "topk_group": model.count("expert_group_used_count", 0, minimum=0) or groups,
        "norm_topk_prob": model.flag("expert_weights_norm", False),
        "routed_scaling_factor": model.get("expert_weights_scale") or 1.0,
        "num_nextn_predict_layers": 0,
    }


def _deepseek2(model: _Model) -> Values:
    # In newer files the keys without "_mla" describe the latent cache instead of a head.
    suffix = "_mla" if "attention.key_length_mla" in model else ""
    model.ignore("attention.head_count_kv", "attention.key_length", "attention.value_length")
    rope_dim, values = model.count("rope.dimension_count"), _deepseek_experts(model)
    if multiplier := model.get(key := "rope.scaling.yarn_log_multiplier"):
        # The file has only mscale_all_dim. In DeepSeek's and Kimi's models mscale equals it.
        mscale = round(10 * model.number(key, multiplier), 6)
        if scaling := _rope(model).get("rope_scaling"):
            values["rope_scaling"] = scaling | {"mscale": mscale, "mscale_all_dim": mscale}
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


def _glm4moe(model: _Model) -> Values:
    return {
        "model_type": "glm4_moe",
        **_attention(model, partial_rope=True),
        **_deepseek_experts(model),
        "use_qk_norm": model.has("attn_q_norm.weight"),
    }


def _ernie4_5(model: _Model) -> Values:
    attention = _attention(model)
    return {"model_type": "ernie4_5", "use_bias": attention.pop("attention_bias"), **attention}


def _ernie4_5_moe(model: _Model) -> Values:
    size = _expert_size(model)
    return _ernie4_5(model) | {
        "model_type": "ernie4_5_moe",
        **_experts(model, "moe_num_experts", "moe_k"),
        "moe_intermediate_size": size,
        "moe_num_shared_experts": _shared_expert_size(model) // size,
        "moe_layer_start_index": model.count("leading_dense_block_count", 0, minimum=0),
        "moe_layer_end_index": max(model.layers_with("ffn_gate_inp.weight"), default=-1),
        "moe_layer_interval": model.count("interleave_moe_layer_step", 1),
    }


ARCHITECTURES: dict[str, Callable[[_Model], Values]] = {
    "deepseek2": _deepseek2,
    "ernie4_5": _ernie4_5,
    "ernie4_5-moe": _ernie4_5_moe,
    "glm4moe": _glm4moe,
    "granitemoe": _granitemoe,
    "llama": _llama,
    "olmoe": _olmoe,
    "qwen2": _qwen2,
    "qwen2moe": _qwen2moe,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3moe,
    "smollm3": _smollm3,
}


def read_architecture(metadata: Config) -> str:
    metadata.require("general.type", "model")
    return metadata.choice(ARCHITECTURE_KEY, ARCHITECTURES)


def model_config(header: Header) -> Values:
    architecture = read_architecture(header.metadata)
    model = _Model(header, architecture)
    values = _decoder(model) | ARCHITECTURES[architecture](model)
    model.refuse_unread_keys()
    return values
