"""Compares a model's predictions, in a given precision, with those of the unquantised model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from paddle_moe.engine.llm import LLM

# This many rows of float64 logits take 40 MB with a large vocabulary.
_ROWS_AT_ONCE = 32


@dataclass(frozen=True)
class Accuracy:
    tokens: int
    divergence: float
    perplexity: float
    exact_perplexity: float
    same_top_token: float


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def measure(llm: LLM, exact: LLM, token_ids: Sequence[int], window: int) -> Accuracy:
    """Scores only the second half of each window, so that every token has a context."""
    columns = []
    for start in range(0, len(token_ids) - window + 1, window):
        ids = token_ids[start : start + window]
        logits = [model.logits(ids[:-1]) for model in (llm, exact)]
        for first in range(window // 2, window - 1, _ROWS_AT_ONCE):
            ours, expected = (log_softmax(rows[first : first + _ROWS_AT_ONCE]) for rows in logits)
            targets = np.arange(len(ours)), ids[first + 1 : first + 1 + len(ours)]
            divergence = (np.exp(expected) * (expected - ours)).sum(-1)
            same = ours.argmax(-1) == expected.argmax(-1)
            columns.append(np.stack([divergence, -ours[targets], -expected[targets], same]))
    scores = np.concatenate(columns, axis=1)
    divergence, loss, exact_loss, same = scores.mean(1)
    return Accuracy(scores.shape[1], divergence, np.exp(loss), np.exp(exact_loss), same)
