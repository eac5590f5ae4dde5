"""Finds the text model in a checkpoint that also has towers for images or audio."""

from collections.abc import Collection, Mapping
from typing import TypeVar

from paddle_moe.config import Config

T = TypeVar("T")

# These describe the whole checkpoint, so they may be beside `text_config`, and then they win.
_SHARED_KEYS = (
    *("quantization_config", "compression_config", "quantization", "is_quantized"),
    *("dtype", "torch_dtype", "tie_word_embeddings", "tokenizer_class"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
    *("paddlenlp_version", "paddleformers_version"),
)
# PaddleFormers saves Qwen3.5's text model under the type of another family.
_MISNAMED_TYPE = "qwen3_vl_moe_text"
# What the names of the text model's tensors have in place of "model.", and of the head's "".
_PREFIXES = {"model.language_model.": "", "language_model.model.": "language_model."}
_HEAD = "lm_head."


def text_config(config: Config) -> Config:
    """The config that the text model would have if it were saved alone."""
    if "text_config" not in config:
        return config
    inner = config.section("text_config")
    values = inner.given | {key: config.get(key) for key in _SHARED_KEYS if key in config}
    if inner.get("model_type") in (None, _MISNAMED_TYPE):
        values["model_type"] = config.get("model_type")
    # Which level transformers reads depends on the class that loads the model.
    if inner.flag("tie_word_embeddings"):
        values["tie_word_embeddings"] = True
    return Config(values, inner.origin)


def text_prefixes(names: Collection[str]) -> tuple[str, str] | None:
    """The prefixes of the text model's body and head, or None if it is not nested."""
    for body, before_head in _PREFIXES.items():
        if any(name.startswith(body) for name in names):
            return body, before_head + _HEAD
    return None


def spellings(name: str) -> list[str]:
    """What a tensor or module of the text model is called alone, and beside towers."""
    return [name, *(body + name.removeprefix("model.") for body in _PREFIXES)]


def without_towers(by_tensor: Mapping[str, T]) -> dict[str, T]:
    """The entries for the tensors of the text model."""
    prefixes = text_prefixes(by_tensor)
    kept = (*prefixes, _HEAD) if prefixes else ""
    return {name: value for name, value in by_tensor.items() if name.startswith(kept)}
