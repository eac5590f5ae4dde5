"""Rotary frequencies from a config, spelled as transformers does, old or new, or as PaddleNLP does.

The arithmetic is float32, step for step as the models were trained with: at position 100,000, one
unit in a frequency's last place turns the angle by 0.006.
"""

import math
from dataclasses import dataclass

import numpy as np

from paddle_moe.config import Config

_BASE_KEYS = ("rope_theta", "partial_rotary_factor")


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    scale: float
    """Multiplies the cosines and sines."""
    max_positions: int
    softmax_gain: float
    """By which latent attention multiplies all of a score, its plain channels' part too."""


def _llama3(frequencies: np.ndarray, scaling: Config, trained_length: int) -> np.ndarray:
    """Slows the waves that are long beside the trained length, and blends in between."""
    low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
    if high <= low:
        raise scaling.refuse("high_freq_factor", "must be above low_freq_factor")
    turns = trained_length / (2 * math.pi / frequencies)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return (1 - kept) * frequencies / scaling.number("factor") + kept * frequencies


def _yarn(
    periods: np.ndarray, theta: float, scaling: Config, trained_length: int, factor: float
) -> np.ndarray:
    pairs = len(periods)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(trained_length / (2 * math.pi * times)) / math.log(theta)

    first = pair_that_turns(scaling.number("beta_fast", 32))
    last = pair_that_turns(scaling.number("beta_slow", 1))
    if scaling.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - np.clip((np.arange(pairs, dtype=np.float32) - first) / (last - first or 0.001), 0, 1)
    return 1 / (factor * periods) * (1 - kept) + 1 / periods * kept


def _yarn_scales(scaling: Config, factor: float) -> tuple[float, float]:
    def growth(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    default, everywhere = growth(1), 1.0
    if scaling.get("mscale_all_dim"):
        everywhere = growth(scaling.number("mscale_all_dim"))
        if scaling.get("mscale"):
            default = growth(scaling.number("mscale")) / everywhere
    return scaling.number("attention_factor", default), everywhere**2


def _scaling(config: Config) -> tuple[str, Config]:
    scaling, given = config.section("rope_parameters"), config.section("rope_scaling")
    if given.items():
        # Users add `rope_scaling` to a config whose base is in `rope_parameters`.
        base = {key: scaling.get(key) for key in _BASE_KEYS if key in scaling}
        scaling = Config(base | dict(given.items()), given.origin)
    kind_key = "rope_type" if "rope_type" in scaling else "type"
    kind = scaling.choice(kind_key, ("default", "linear", "dynamic", "llama3", "yarn"), "default")
    if kind == "dynamic":
        scaling.require("alpha", 1)  # Hunyuan's, which changes the base at every length
    if kind != "default" or "rope_scaling_type" not in config:
        return kind, scaling
    if config.get("model_type") != "llama":
        raise config.refuse(
            "rope_scaling_type", "is for llama only; PaddleNLP ignores it elsewhere"
        )
    kind = config.choice("rope_scaling_type", ("linear", "ntk", "dynamic_ntk"))
    return kind, scaling.with_defaults(factor=config.number("rope_scaling_factor", 1.0))


def read_rope(config: Config, head_width: int, *, may_be_partial: bool = False) -> Rope:
    kind, scaling = _scaling(config)
    key = "partial_rotary_factor"
    share = scaling.number(key, config.number(key, 1))
    if share > 1 or (share < 1 and not may_be_partial):
        raise config.refuse(key, f"{share} is not supported")
    width = int(head_width * share)
    if width % 2 or not width:
        raise config.refuse(
            "head_dim", f"must leave an even number of rotated channels, got {width}"
        )
    theta = scaling.number("rope_theta", config.number("rope_theta", 10000.0))
    if theta <= 1:
        raise config.refuse("rope_theta", f"must be above 1, got {theta}")
    positions = config.count("max_position_embeddings", 2048, limit=1 << 30)
    # As in transformers, a value at the top of the config wins.
    key = "original_max_position_embeddings"
    owner = config if kind in ("llama3", "yarn") and key in config else scaling
    trained_length = owner.count(key, positions, limit=1 << 30)
    # Dynamic scaling changes nothing up to max_position_embeddings, which stays the context.
    factor = 1.0
    if kind in ("linear", "ntk", "yarn"):
        factor = scaling.number("factor", positions / trained_length if kind == "yarn" else None)
        positions = max(positions, int(trained_length * factor))
    if kind == "ntk":
        theta *= factor ** (width / max(width - 2, 1))

    exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
    periods = (theta ** exponents.astype(np.float64)).astype(np.float32)
    frequencies, scale, softmax_gain = 1 / periods, 1.0, 1.0
    if kind == "linear":
        frequencies /= factor
    elif kind == "llama3":
        frequencies = _llama3(frequencies, scaling, trained_length)
    elif kind == "yarn":
        frequencies = _yarn(periods, theta, scaling, trained_length, factor)
        scale, softmax_gain = _yarn_scales(scaling, factor)
    return Rope(tuple(frequencies.tolist()), scale, positions, softmax_gain)
