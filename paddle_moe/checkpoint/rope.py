"""Rotary frequencies from a config, spelled the old way (rope_scaling) or new (rope_parameters).

The arithmetic is float32, step for step as the models were trained with: at position 100,000, one
unit in a frequency's last place turns the angle by 0.006.
"""

import math
from dataclasses import dataclass

import numpy as np

from paddle_moe.checkpoint.config import Config


@dataclass(frozen=True)
class Rope:
    frequencies: np.ndarray
    scale: float
    """Multiplies the cosines and sines."""
    max_positions: int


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


def _yarn_scale(scaling: Config, factor: float) -> float:
    def growth(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    default = growth(1)
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        default = growth(scaling.number("mscale")) / growth(scaling.number("mscale_all_dim"))
    return scaling.number("attention_factor", default)


def read_rope(
    config: Config, width: int, *, default_theta: float = 10000.0, default_positions: int = 2048
) -> Rope:
    """The rotation of `width` channels."""
    scaling = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
    if width % 2:
        raise config.refuse("head_dim", f"must be even, got {width}")
    for source in (config, scaling):
        if source.get("partial_rotary_factor", 1) != 1:
            raise source.refuse("partial_rotary_factor", "other than 1 is not supported")
    theta = scaling.number("rope_theta", config.number("rope_theta", default_theta))
    if theta <= 1:
        raise config.refuse("rope_theta", f"must be above 1, got {theta}")
    kind_key = "rope_type" if "rope_type" in scaling else "type"
    kind = scaling.choice(kind_key, ("default", "linear", "llama3", "yarn"), "default")
    positions = config.count("max_position_embeddings", default_positions, limit=1 << 30)
    trained_length = scaling.count("original_max_position_embeddings", positions, limit=1 << 30)

    exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
    periods = (theta ** exponents.astype(np.float64)).astype(np.float32)
    if kind == "linear":
        factor = scaling.number("factor")
        return Rope(1 / periods / factor, 1.0, max(positions, int(trained_length * factor)))
    if kind == "llama3":
        return Rope(_llama3(1 / periods, scaling, trained_length), 1.0, positions)
    if kind == "yarn":
        factor = scaling.number("factor", positions / trained_length)
        frequencies = _yarn(periods, theta, scaling, trained_length, factor)
        return Rope(
            frequencies, _yarn_scale(scaling, factor), max(positions, int(trained_length * factor))
        )
    return Rope(1 / periods, 1.0, positions)
