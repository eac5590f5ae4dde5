"""Samples the next token from logits."""

from paddle_moe.ops.native import call, paddle

__all__ = ["sample"]


def sample(
    logits: paddle.Tensor,
    *,
    temperature: paddle.Tensor | None = None,
    top_k: paddle.Tensor | None = None,
    top_p: paddle.Tensor | None = None,
    seeds: paddle.Tensor | None = None,
    repetition_penalty: paddle.Tensor | None = None,
    history: paddle.Tensor | None = None,
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Picks a token from each row of logits; returns (ids, their unmodified log-probabilities).

    Each parameter has one value per row. They apply in the order penalty, temperature, top-k,
    top-p, and a temperature of None or 0 is greedy. `seeds` is int64 [rows, 2], a seed and the
    index of the draw, and is the only source of randomness. `history` [rows, any] lists the tokens
    to penalise, padded with -1. A row that holds NaN or +inf, or nothing but -inf, gets id -1.
    """
    ids, logprobs = call(
        "sample", logits, temperature, top_k, top_p, seeds, repetition_penalty, history
    )
    return ids, logprobs
