"""A GGUF file's metadata as config.json: the parts that architectures share.

What the metadata does not record, such as biases and tied embeddings, follows from the tensors.
"""

import math
from collections.abc import Iterable
from typing import Any

from paddle_moe.checkpoint.gguf.data import FLOAT_TYPES, open_entries
from paddle_moe.checkpoint.gguf.header import Header
from paddle_moe.config import CheckpointError, Config
from paddle_moe.decoder.rope import FREQUENCY_FACTORS

ARCHITECTURE_KEY = "general.architecture"
# These tensors have a divisor for each of RoPE's frequencies, and go into the config.
ROPE_FACTORS = "rope_freqs.weight"
LONGROPE_FACTORS = {f"{kind}_factor": f"rope_factors_{kind}.weight" for kind in ("short", "long")}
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

    def for_each_layer(self, key: str, default: int | None = None) -> list[int]:
        """The file may have one count or flag for all layers, or a list."""
        layers, values = self.layer_count, self.get(key)
        if not isinstance(values, list):
            return [self.count(key, default, minimum=0)] * layers
        if len(values) < layers or not all(isinstance(each, int) and each >= 0 for each in values):
            raise self.refuse(key, f"must have a count or a flag for each of {layers} layers")
        return values[:layers]

    def shared_count(
        self, key: str, default: int | None = None, layers: Iterable[int] | None = None
    ) -> int:
        """The count that all these layers have. Zero marks a layer that needs none."""
        if not isinstance(self.get(key), list):
            return self.count(key, default)
        values = self.for_each_layer(key)
        counts = set(values if layers is None else (values[index] for index in layers)) - {0}
        if len(counts) > 1:
            raise self.refuse(key, f"{values} differs between layers, which is not supported")
        return counts.pop() if counts else default or 1

    def quotient(self, key: str, divisor: int) -> int:
        quotient, rest = divmod(self.count(key), divisor)
        if rest:
            raise self.refuse(key, f"must be a multiple of {divisor}, got {self.get(key)}")
        return quotient

    def layers_with(self, tensor: str) -> list[int]:
        return [i for i in range(self.layer_count) if f"blk.{i}.{tensor}" in self.tensors]

    def has(self, *tensors: str) -> bool:
        return any(map(self.layers_with, tensors))

    def columns(self, tensor: str) -> int:
        """Of the first layer that has this tensor, or 0 if none has."""
        layers = self.layers_with(tensor)
        return self.tensors[f"blk.{layers[0]}.{tensor}"].shape[-1] if layers else 0

    def rope_factors(self, tensor: str) -> list[float] | None:
        if not (entry := self.tensors.get(tensor)):
            return None
        with open_entries([entry]) as tensors:
            tensors[tensor].expect_shape((self.count("rope.dimension_count") // 2,))
            return tensors[tensor].read().astype(float).tolist()


def fraction(part: int, whole: int) -> float:
    """A ratio that gives `part` again when it is multiplied by `whole` and rounded down."""
    ratio = part / whole
    return ratio if ratio * whole >= part else math.nextafter(ratio, 1)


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
    if factors := model.rope_factors(ROPE_FACTORS):
        values[FREQUENCY_FACTORS] = factors
    return values


def read_decoder(model: Model) -> Values:
    if not (embedding := model.tensors.get(_EMBEDDING)):
        raise CheckpointError(f"{model.origin} lacks the tensor {_EMBEDDING}")
    # A model may have only experts, and Nemotron's files give an RMSNorm's epsilon another name.
    sizes = model.for_each_layer("feed_forward_length", 0)
    epsilon = model.get("attention.layer_norm_epsilon")
    return {
        "vocab_size": embedding.shape[0],
        "hidden_size": model.count("embedding_length"),
        "intermediate_size": next(filter(None, sizes), 0) or expert_size(model),
        "num_hidden_layers": model.layer_count,
        "num_attention_heads": model.count("attention.head_count"),
        "max_position_embeddings": model.count("context_length", limit=1 << 30),
        "rms_norm_eps": model.number("attention.layer_norm_rms_epsilon", epsilon),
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
        "num_key_value_heads": model.shared_count("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "attention_bias": model.has("attn_q.bias", "attn_qkv.bias"),
    } | ({"partial_rotary_factor": fraction(rotated, head_dim)} if partial_rope else {})


def read_experts(model: Model, count_name: str, top_k_name: str = "num_experts_per_tok") -> Values:
    top_k = model.shared_count("expert_used_count")
    return {count_name: model.count("expert_count"), top_k_name: top_k}


def expert_size(model: Model) -> int:
    stored = model.columns("ffn_down_exps.weight") or None
    return model.shared_count("expert_feed_forward_length", stored)


def shared_expert_size(model: Model) -> int:
    # Older files lack these keys, and ERNIE's converter miscalculates the length.
    model.ignore("expert_shared_count", "expert_shared_feed_forward_length")
    return model.columns("ffn_down_shexp.weight")
