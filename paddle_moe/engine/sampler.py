"""Samples a token from each row of a step's logits, each with its own request's settings."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from paddle_moe import ops
from paddle_moe.engine.logits_processors import LogitChanges
from paddle_moe.engine.requests import SamplingParams, TopLogprobs
from paddle_moe.ops.device import Device
from paddle_moe.ops.native import paddle


class Row(NamedTuple):
    params: SamplingParams
    seed: int
    position: int
    """Seed and position alone fix the random number, whatever the batching or preemption."""
    changes: LogitChanges


class Sampled(NamedTuple):
    token: int
    """The token id, or -1 if the row's logits are not finite."""
    logprob: float
    logit: float
    top_logprobs: TopLogprobs


def _op_arguments(rows: Sequence[Row]) -> dict[str, np.ndarray]:
    arguments = {}
    if any(row.params.temperature for row in rows):
        arguments["temperature"] = np.array([row.params.temperature for row in rows], np.float32)
        arguments["top_k"] = np.array([row.params.top_k for row in rows], np.int32)
        arguments["top_p"] = np.array([row.params.top_p for row in rows], np.float32)
        arguments["seeds"] = np.array([(row.seed, row.position) for row in rows], np.int64)
    if any(row.changes.repeated for row in rows):
        # `_biased` has already penalised the tokens that have a bias.
        histories = [list(row.changes.repeated.difference(row.changes.bias)) for row in rows]
        penalties = [row.params.repetition_penalty for row in rows]
        arguments["repetition_penalty"] = np.array(penalties, np.float32)
        arguments["history"] = np.full((len(rows), max(1, *map(len, histories))), -1, np.int32)
        for padded, history in zip(arguments["history"], histories, strict=True):
            padded[: len(history)] = history
    return arguments


def _biased(logits: paddle.Tensor, rows: Sequence[Row], device: Device) -> paddle.Tensor:
    """Adds the biases. Biased tokens are penalised here, as `ops.sample` would scale the bias."""
    row_indices = np.repeat(np.arange(len(rows)), [len(row.changes.bias) for row in rows])
    tokens = np.array([token for row in rows for token in row.changes.bias])
    indices = [device.tensor(row_indices), device.tensor(tokens)]
    biases = [bias for row in rows for bias in row.changes.bias.values()]
    bias = device.tensor(np.array(biases, np.float32))
    if not any(row.changes.repeated for row in rows):
        return paddle.index_put(logits, indices, bias, accumulate=True)
    penalties = [
        params.repetition_penalty if token in changes.repeated else 1
        for params, _, _, changes in rows
        for token in changes.bias
    ]
    penalty = device.tensor(np.array(penalties, np.float32))
    values = paddle.gather_nd(logits, paddle.stack(indices, 1))
    penalized = paddle.where(values > 0, values / penalty, values * penalty)
    return paddle.index_put(logits, indices, penalized + bias)


def sample(logits: paddle.Tensor, rows: Sequence[Row], device: Device) -> list[Sampled]:
    """The reported log-probabilities come from the logits before penalties and temperature."""
    has_bias = np.array([bool(row.changes.bias) for row in rows])
    arguments = {name: device.tensor(values) for name, values in _op_arguments(rows).items()}
    results = ops.sample(_biased(logits, rows, device) if has_bias.any() else logits, **arguments)
    (tokens, logprobs), token_logits = (each.numpy() for each in results), np.zeros(len(rows))
    top_logprobs: list[TopLogprobs] = [()] * len(rows)
    top_count = min(max(row.params.top_logprobs for row in rows), logits.shape[1])

    def logits_of(token_ids: np.ndarray) -> np.ndarray:
        columns = device.tensor(np.maximum(token_ids, 0)[:, None])
        return paddle.index_sample(logits, columns).numpy()[:, 0]

    if top_count or any(row.params.logprobs for row in rows):
        token_logits = logits_of(tokens)
        if top_count or has_bias.any():
            best, best_logprobs = (each.numpy() for each in ops.sample(logits))
            logsumexp = logits_of(best) - best_logprobs
            logprobs = np.where(has_bias, token_logits - logsumexp, logprobs)
        if top_count:
            values, ids = (each.numpy() for each in paddle.topk(logits, top_count))
            best_first = zip(ids.tolist(), (values - logsumexp[:, None]).tolist(), strict=True)
            for index, (row, columns) in enumerate(zip(rows, best_first, strict=True)):
                top_logprobs[index] = tuple(zip(*columns, strict=True))[: row.params.top_logprobs]
    return list(
        map(Sampled, tokens.tolist(), logprobs.tolist(), token_logits.tolist(), top_logprobs)
    )
