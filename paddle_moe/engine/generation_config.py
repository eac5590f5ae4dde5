"""Reads a model's special tokens and default sampling parameters from generation_config.json."""

import warnings
from typing import Any

from paddle_moe.checkpoint.zoo import read_config
from paddle_moe.config import GENERATION_FILE, Config, ModelFolder
from paddle_moe.engine.requests import SamplingParams

_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_SAMPLING = ("temperature", "top_k", "top_p")


def eos_token_ids(folder: ModelFolder) -> list[int]:
    generation = Config.read(folder / GENERATION_FILE, optional=True)
    config = generation if "eos_token_id" in generation else read_config(folder)
    return config.token_ids("eos_token_id")


def suppressed_token_ids(folder: ModelFolder, vocab_size: int) -> set[int]:
    """The tokens that are never sampled, such as those that would close an image."""
    generation = Config.read(folder / GENERATION_FILE, optional=True)
    return {token for token in generation.token_ids("suppress_tokens") if 0 <= token < vocab_size}


def sampling_defaults(folder: ModelFolder) -> dict[str, Any]:
    """The fields of `SamplingParams` that the model sets."""
    config = Config.read(folder / GENERATION_FILE, optional=True)
    values: dict[str, Any] = {}
    for name in (*_PENALTIES, *_SAMPLING):
        if (value := config.get(name)) is None:
            continue
        if name == "top_k" and isinstance(value, float) and value.is_integer():
            value = int(value)
        try:
            SamplingParams(**{name: value})
            values[name] = value
        except ValueError as error:  # only a warning, as callers may give their own values
            warnings.warn(f"{config.origin}: {error}; it is ignored", RuntimeWarning, stacklevel=3)
    do_sample = None
    if "do_sample" in config:
        do_sample = bool(config.get("do_sample"))
    elif "decode_strategy" in config:  # PaddleNLP's spelling
        do_sample = config.get("decode_strategy") == "sampling"
    if do_sample:
        values.setdefault("temperature", 1.0)
    elif do_sample is not None:
        values = {name: values[name] for name in _PENALTIES if name in values} | {"temperature": 0}
    return values
