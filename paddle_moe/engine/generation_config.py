"""What a model's makers say about generating with it."""

from pathlib import Path
from typing import Any

from paddle_moe.checkpoint.config import CheckpointError, Config
from paddle_moe.engine.requests import SamplingParams

GENERATION_FILE = "generation_config.json"
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_SAMPLING = ("temperature", "top_k", "top_p")


def eos_token_ids(folder: Path) -> list[int]:
    generation = Config.read(folder / GENERATION_FILE, optional=True)
    config = generation if "eos_token_id" in generation else Config.read(folder / "config.json")
    return config.token_ids("eos_token_id")


def sampling_defaults(folder: Path) -> dict[str, Any]:
    """The fields of `SamplingParams` that the model sets."""
    config = Config.read(folder / GENERATION_FILE, optional=True)
    values = {name: config.get(name) for name in (*_PENALTIES, *_SAMPLING) if name in config}
    samples = None
    if "do_sample" in config:
        samples = config.flag("do_sample")
    elif "decode_strategy" in config:  # PaddleNLP's spelling
        samples = config.get("decode_strategy") == "sampling"
    if samples:
        values.setdefault("temperature", 1.0)
    elif samples is not None:
        values = {name: values[name] for name in _PENALTIES if name in values} | {"temperature": 0}
    try:
        SamplingParams(**values)
    except ValueError as error:
        raise CheckpointError(f"{config.origin}: {error}") from None
    return values
