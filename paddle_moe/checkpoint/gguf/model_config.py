"""A GGUF file's metadata as config.json: the parts that architectures share.

What the metadata does not record, such as biases and tied embeddings, follows from the tensors.
"""

from typing import Any

from paddle_moe.checkpoint.gguf.data import FLOAT_TYPES, open_entries
from paddle_moe.checkpoint.gguf.header import Header
from paddle_moe.config import CheckpointError, Config
from paddle_moe.decoder.rope import FREQUENCY_FACTORS

ARCHITECTURE_KEY = "general.architecture"
ROPE_FACTORS_TENSOR = "rope_freqs.weight"
_EMBEDDING = "token_embd.weight"
# These are only descriptive, or repeat what a tensor's shape says.
_IGNORED_KEYS = ("vocab_size", "rope.scaling.finetuned", "rope.scaling.original_context_length")
# Unless an architecture reads these, they must have a value that changes nothing.
_ONE_IS_NEUTRAL = (
    *("attention.causal", "expert_group_count", "expert_group_used_count"),
    *("expert_weights_scale", "expert_gating_func"),
    *("rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor"),
)
Values = dict[str, Any]


class Model(Config):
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


def _yarn(model: Model) -> Values:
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


def read_rope(model: Model) -> Values:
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


def read_decoder(model: Model) -> Values:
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
        **read_rope(model),
    }


def read_attention(model: Model, *, partial_rope: bool = False) -> Values:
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


def read_experts(model: Model, count_name: str, top_k_name: str = "num_experts_per_tok") -> Values:
    return {count_name: model.count("expert_count"), top_k_name: model.count("expert_used_count")}


def expert_size(model: Model) -> int:
    return model.count("expert_feed_forward_length", model.columns("ffn_down_exps.weight") or None)


def shared_expert_size(model: Model) -> int:
    # Older files lack these keys, and ERNIE's converter miscalculates the length.
    model.ignore("expert_shared_count", "expert_shared_feed_forward_length")
    return model.columns("ffn_down_shexp.weight")
