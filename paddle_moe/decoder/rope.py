"""RoPE's frequencies from a config, in transformers' old or new spelling, or in PaddleNLP's.

The arithmetic is float32 and in the same order as in training, because at position 100,000 an error
in a frequency's last bit changes the angle by 0.006.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from paddle_moe.config import Config

# Our own key, with a divisor for each frequency. GGUF files store Llama 3's scaling in that form.
FREQUENCY_FACTORS = "rope_frequency_factors"
_BASE_KEYS = ("rope_theta", "partial_rotary_factor")
_KINDS = ("default", "proportional", "linear", "dynamic", "llama3", "yarn", "longrope", "su")


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    scale: float
    """Multiplies the cosines and sines."""
    max_positions: int
    mla_score_scale: float
    """YaRN's factor for MLA's attention scores, which covers the channels without RoPE too."""
    interleaved: bool = False
    """Whether channels 2i and 2i + 1 form a pair (GPT-J style), not i and i + dim / 2 (NeoX)."""
    short: "Rope | None" = None
    """LongRoPE's other frequencies, for a context within their `max_positions`."""

    @property
    def dim(self) -> int:
        return 2 * len(self.frequencies)

    def channel_order(self, head_dim: int) -> np.ndarray:
        """Reorders a head's channels to NeoX style, the only style that the kernels implement.

        The scores do not change when the query and key weights are reordered alike.
        """
        order = np.arange(head_dim)
        if self.interleaved:
            order[: self.dim] = np.arange(self.dim).reshape(-1, 2).T.ravel()
        return order


def _llama3(frequencies: np.ndarray, scaling: Config, trained_length: int) -> np.ndarray:
    """Scales down the low frequencies, keeps the high ones, and interpolates between them."""
    low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
    if high <= low:
        raise scaling.refuse("high_freq_factor", "must be above low_freq_factor")
    rotations = trained_length / (2 * math.pi / frequencies)
    kept = np.clip((rotations - low) / (high - low), 0, 1)
    return (1 - kept) * frequencies / scaling.number("factor") + kept * frequencies


def _yarn(
    periods: np.ndarray, theta: float, scaling: Config, trained_length: int, factor: float
) -> np.ndarray:
    pairs = len(periods)

    def correction_dim(rotations: float) -> float:
        return pairs * math.log(trained_length / (2 * math.pi * rotations)) / math.log(theta)

    first = correction_dim(scaling.number("beta_fast", 32))
    last = correction_dim(scaling.number("beta_slow", 1))
    if scaling.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - np.clip((np.arange(pairs, dtype=np.float32) - first) / (last - first or 0.001), 0, 1)
    return 1 / (factor * periods) * (1 - kept) + 1 / periods * kept


def _yarn_scales(scaling: Config, factor: float) -> tuple[float, float]:
    def mscale(coefficient: float) -> float:
        return 1 + 0.1 * coefficient * math.log(max(factor, 1))

    default, all_dim = mscale(1), 1.0
    if scaling.get("mscale_all_dim"):
        all_dim = mscale(scaling.number("mscale_all_dim"))
        if scaling.get("mscale"):
            default = mscale(scaling.number("mscale")) / all_dim
    return scaling.number("attention_factor", default), all_dim**2


def _scaling(config: Config) -> tuple[str, Config]:
    scaling, given = config.section("rope_parameters"), config.section("rope_scaling")
    if given.items():
        # Users add `rope_scaling` to a config whose base is in `rope_parameters`.
        base = {key: scaling.get(key) for key in _BASE_KEYS if key in scaling}
        scaling = Config(base | dict(given.items()), given.origin)
    kind_key = "rope_type" if "rope_type" in scaling else "type"
    kind = scaling.choice(kind_key, _KINDS, "default")
    kind = "longrope" if kind == "su" else kind
    if kind == "dynamic":
        scaling.require("alpha", 1)  # Hunyuan's alpha would change the base at every length
    if kind != "default" or "rope_scaling_type" not in config:
        return kind, scaling
    if config.get("model_type") != "llama":
        raise config.refuse(
            "rope_scaling_type", "is for llama only; PaddleNLP ignores it elsewhere"
        )
    kind = config.choice("rope_scaling_type", ("linear", "ntk", "dynamic_ntk"))
    return kind, scaling.with_defaults(factor=config.number("rope_scaling_factor", 1.0))


def _factors(config: Config, key: str, count: int) -> np.ndarray:
    factors = config.sequence(key)
    if len(factors) != count or not all(type(f) in (int, float) and f > 0 for f in factors):
        raise config.refuse(key, f"must be {count} positive numbers")
    return np.array(factors, np.float32)


def _longrope(plain: Rope, periods: np.ndarray, scaling: Config, trained_length: int) -> Rope:
    for key in ("short_mscale", "long_mscale"):
        scaling.require(key)
    factor = max(scaling.number("factor", plain.max_positions / trained_length), 1)
    scale = math.sqrt(1 + math.log(factor) / math.log(max(trained_length, 2)))

    def stretched(key: str) -> Rope:
        frequencies = tuple((1 / (_factors(scaling, key, len(periods)) * periods)).tolist())
        return replace(
            plain, frequencies=frequencies, scale=scaling.number("attention_factor", scale)
        )

    short = replace(stretched("short_factor"), max_positions=trained_length)
    return replace(stretched("long_factor"), short=short)


def read_rope(
    config: Config, head_dim: int, *, may_be_partial: bool = False, interleaved: bool = False
) -> Rope:
    kind, scaling = _scaling(config)
    key = "partial_rotary_factor"
    fraction = scaling.number(key, config.number(key, 1))
    proportional = kind == "proportional"
    if fraction > 1 or (fraction < 1 and not (may_be_partial or proportional)):
        raise config.refuse(key, f"{fraction} is not supported")
    dim = head_dim if proportional else int(head_dim * fraction)
    if dim % 2 or not dim:
        raise config.refuse("head_dim", f"must leave an even number of rotated channels, got {dim}")
    theta = scaling.number("rope_theta", config.number("rope_theta", 10000.0))
    if theta <= 1:
        raise config.refuse("rope_theta", f"must be above 1, got {theta}")
    positions = config.count("max_position_embeddings", 2048, limit=1 << 30)
    # As in transformers, a value at the top of the config wins.
    key = "original_max_position_embeddings"
    owner = config if kind in ("llama3", "yarn", "longrope") and key in config else scaling
    trained_length = owner.count(key, positions, limit=1 << 30)
    # Dynamic scaling changes nothing up to max_position_embeddings, which stays the context.
    factor = 1.0
    if kind in ("linear", "ntk", "yarn"):
        factor = scaling.number("factor", positions / trained_length if kind == "yarn" else None)
        positions = max(positions, int(trained_length * factor))
    if kind == "ntk":
        theta *= factor ** (dim / max(dim - 2, 1))

    exponents = np.arange(0, dim, 2, dtype=np.float32) / np.float32(dim)
    periods = (theta ** exponents.astype(np.float64)).astype(np.float32)
    frequencies, scale, mla_score_scale = 1 / periods, 1.0, 1.0
    if kind == "linear":
        frequencies /= factor
    elif proportional:  # the pairs span the whole head, and only the fastest ones turn
        frequencies[int(fraction * dim // 2) :] = 0
        frequencies /= scaling.number("factor", 1)
    elif kind == "llama3":
        frequencies = _llama3(frequencies, scaling, trained_length)
    elif kind == "yarn":
        frequencies = _yarn(periods, theta, scaling, trained_length, factor)
        scale, mla_score_scale = _yarn_scales(scaling, factor)
    if config.sequence(FREQUENCY_FACTORS):
        frequencies = frequencies / _factors(config, FREQUENCY_FACTORS, len(frequencies))
    rope = Rope(tuple(frequencies.tolist()), scale, positions, mla_score_scale, interleaved)
    return _longrope(rope, periods, scaling, trained_length) if kind == "longrope" else rope
