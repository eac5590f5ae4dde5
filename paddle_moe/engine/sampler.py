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
    logprob: float = 0.0
    logit: float = 0.0
    """This and `logprob` are valid only if the row asked for log-probabilities."""
    top_logprobs: TopLogprobs = ()


def _op_arguments(rows: Sequence[Row]) -> dict[str, np.ndarray]:
    arguments: dict[str, np.ndarray] = {}
    if any(row.params.temperature for row in rows):
        arguments["temperature"] = np.array([row.params.temperature for row in rows], np.float32)
        arguments["seeds"] = np.array([(row.seed, row.position) for row in rows], np.int64)
        # Leaving these out saves a GPU two launches.
        if any(row.params.top_k or row.params.top_p < 1 for row in rows):
            arguments["top_k"] = np.array([row.params.top_k for row in rows], np.int32)
            arguments["top_p"] = np.array([row.params.top_p for row in rows], np.float32)
    if any(row.changes.repeated for row in rows):
        # `_biased` has already penalised the tokens that have a bias.
        histories = [list(row.changes.repeated.difference(row.changes.bias)) for row in rows]
        penalties = [row.params.repetition_penalty for row in rows]
        arguments["repetition_penalty"] = np.array(penalties, np.float32)
        arguments["history"] = np.full((len(rows), max(1, *map(len, histories))), -1, np.int32)
        for padded, history in zip(arguments["history"], histories, strict=True):
            padded[: len(history)] = history
    return arguments


def _bias_arguments(rows: Sequence[Row]) -> dict[str, np.ndarray]:
    counts = [len(row.changes.bias) for row in rows]
    if not any(counts):
        return {}
    biases = [bias for row in rows for bias in row.changes.bias.values()]
    arguments: dict[str, np.ndarray] = {
        "row_indices": np.repeat(np.arange(len(rows)), counts),
        "tokens": np.array([token for row in rows for token in row.changes.bias]),
        "bias": np.array(biases, np.float32),
    }
    if any(row.changes.repeated for row in rows):
        penalties = [
            params.repetition_penalty if token in changes.repeated else 1
            for params, _, _, changes in rows
            for token in changes.bias
        ]
        arguments["penalty"] = np.array(penalties, np.float32)
    return arguments


def _add_bias(
    logits: paddle.Tensor,
    row_indices: paddle.Tensor,
    tokens: paddle.Tensor,
    bias: paddle.Tensor,
    penalty: paddle.Tensor | None = None,
) -> paddle.Tensor:
    """Works in place. Biased tokens are penalised here, as `ops.sample` would scale the bias."""
    indices = [row_indices, tokens]
    if penalty is None:
        return paddle.index_put_(logits, indices, bias, accumulate=True)
    values = paddle.gather_nd(logits, paddle.stack(indices, 1))
    penalized = paddle.where(values > 0, values / penalty, values * penalty)
    return paddle.index_put_(logits, indices, penalized + bias)


def _read_back(tensors: Sequence[paddle.Tensor], device: Device) -> list[np.ndarray]:
    """Returns each tensor as [rows, any]. A GPU joins them in float32, which holds any token id."""
    rows = tensors[0].shape[0]
    if not device.is_gpu:
        return [each.numpy().reshape(rows, -1) for each in tensors]
    matrices = [each.reshape([rows, -1]).astype("float32") for each in tensors]
    ends = np.cumsum([matrix.shape[1] for matrix in matrices])
    return np.hsplit(paddle.concat(matrices, 1).numpy(), ends[:-1])


def _with_logprobs(
    logits: paddle.Tensor,
    rows: Sequence[Row],
    ids: paddle.Tensor,
    op_logprobs: paddle.Tensor,
    device: Device,
) -> list[Sampled]:
    def logits_of(token_ids: paddle.Tensor) -> paddle.Tensor:
        return paddle.index_sample(logits, token_ids.clip(0).unsqueeze(1))

    has_bias = np.array([[bool(row.changes.bias)] for row in rows])
    top_count = min(max(row.params.top_logprobs for row in rows), logits.shape[1])
    wanted = [ids, op_logprobs, logits_of(ids)]
    if top_count or has_bias.any():
        best, best_logprobs = ops.sample(logits)
        wanted.append(logits_of(best) - best_logprobs.unsqueeze(1))
    if top_count:
        wanted += paddle.topk(logits, top_count)
    tokens, logprobs, token_logits, *rest = _read_back(wanted, device)
    top_logprobs: list[TopLogprobs] = [()] * len(rows)
    if rest:
        logsumexp, *top = rest
        logprobs = np.where(has_bias, token_logits - logsumexp, logprobs)
    if top_count:
        values, top_ids = top
        best_first = zip(top_ids.astype(int).tolist(), (values - logsumexp).tolist(), strict=True)
        for index, (row, columns) in enumerate(zip(rows, best_first, strict=True)):
            top_logprobs[index] = tuple(zip(*columns, strict=True))[: row.params.top_logprobs]
    fields = (each[:, 0].tolist() for each in (tokens.astype(int), logprobs, token_logits))
    return list(map(Sampled, *fields, top_logprobs))


def sample(logits: paddle.Tensor, rows: Sequence[Row], device: Device) -> list[Sampled]:
    """The reported log-probabilities come from the logits before penalties and temperature.

    It may change `logits`. On a GPU it makes at most one upload, which does not wait for the
    logits, and one read-back.
    """
    bias_arrays = _bias_arguments(rows)
    arguments = device.tensors(_op_arguments(rows) | bias_arrays)
    bias = {name: arguments.pop(name) for name in bias_arrays}
    wants_logprobs = any(row.params.logprobs or row.params.top_logprobs for row in rows)
    biased = _add_bias(logits.clone() if wants_logprobs else logits, **bias) if bias else logits
    ids, logprobs = ops.sample(biased, **arguments)
    if wants_logprobs:
        return _with_logprobs(logits, rows, ids, logprobs, device)
    return list(map(Sampled, ids.numpy().tolist()))
