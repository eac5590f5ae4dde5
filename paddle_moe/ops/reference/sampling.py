"""The reference and the case for sampling."""

import numpy as np

from paddle_moe.ops.reference.cases import Check, case
from paddle_moe.ops.reference.numerics import Array, argsort_descending, as_float64, softmax


def sample_probabilities(
    logits: Array,
    *,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    repetition_penalty: float = 1.0,
    history: Array | None = None,
) -> Array:
    """Returns the distribution that `sample` draws from, for one row."""
    logits = as_float64(logits)
    if history is not None:
        seen = np.unique(history[history >= 0])
        logits[seen] *= np.where(logits[seen] > 0, 1 / repetition_penalty, repetition_penalty)
    kept = argsort_descending(logits)[: 1 if temperature == 0 else top_k or None]
    weights = softmax(logits[kept] / (temperature or 1))
    count = len(kept) if top_p == 1 else np.searchsorted(np.cumsum(weights), top_p) + 1
    probabilities = np.zeros_like(logits)
    probabilities[kept[:count]] = weights[:count] / weights[:count].sum()
    return probabilities


def uniform(seed: int, draw: int) -> float:
    """Returns a draw's random number in [0, 1), by SplitMix64 from a scrambled seed."""

    def mix(bits: int) -> int:
        bits %= 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return bits ^ bits >> 31

    return (mix(mix(int(seed)) + (int(draw) + 1) * 0x9E3779B97F4A7C15) >> 11) / 2**53


def sample(
    logits: Array, *, seeds: Array | None = None, **parameters: Array
) -> tuple[Array, Array]:
    ids = np.zeros(len(logits), np.int64)
    for row in range(len(logits)):
        probabilities = sample_probabilities(
            logits[row], **{name: s[row] for name, s in parameters.items()}
        )
        position = 0.0 if seeds is None else uniform(*seeds[row])
        ids[row] = np.searchsorted(np.cumsum(probabilities), position, side="right")
    chosen = as_float64(logits)[np.arange(len(ids)), ids]
    return ids, chosen - np.logaddexp.reduce(as_float64(logits), axis=-1)


@case("sample", dtypes=("float32",))
def _check_sample(check: Check) -> None:
    logits = check.normal(6, 9001, scale=3, dtype="float32")
    check(sample, logits)
    check(
        sample,
        logits,
        temperature=np.array([0, 0.7, 1, 1.3, 0.9, 1], np.float32),
        top_k=np.array([0, 0, 5, 0, 40, 0], np.int32),
        top_p=np.array([1, 1, 1, 0.6, 0.8, 0.99], np.float32),
        seeds=np.arange(12).reshape(6, 2),
        repetition_penalty=np.full(6, 1.5, np.float32),
        history=np.argsort(-logits.values)[:, :3].astype(np.int32),
    )
