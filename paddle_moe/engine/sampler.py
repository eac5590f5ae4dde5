"""Gathers each request's settings for the sampling op."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from paddle_moe import ops
from paddle_moe.engine.requests import Alternatives, SamplingParams
from paddle_moe.ops.device import Device
from paddle_moe.ops.native import paddle


class Draw(NamedTuple):
    params: SamplingParams
    seed: int
    tokens: list[int]
    drafts: tuple[int, ...]
    offsets: Mapping[int, float]
    """What to add to some tokens' logits."""

    @property
    def number(self) -> int:
        """The token's position, which batching, pre-emption and speculation cannot change."""
        return len(self.tokens) + len(self.drafts)


class Drawn(NamedTuple):
    token: int
    """-1 if the row is not finite."""
    logprob: float
    logit: float
    alternatives: Alternatives


def _history(draw: Draw) -> list[int]:
    """The tokens that the op is to penalise. `_with_offsets` penalises those with an offset."""
    if draw.params.repetition_penalty == 1:
        return []
    tokens = [*draw.tokens, *draw.drafts]
    return list(set(tokens) - draw.offsets.keys()) if draw.offsets else tokens


def _settings(draws: Sequence[Draw]) -> dict[str, np.ndarray]:
    settings = {}
    if any(draw.params.temperature for draw in draws):
        settings["temperature"] = np.array([draw.params.temperature for draw in draws], np.float32)
        settings["top_k"] = np.array([draw.params.top_k for draw in draws], np.int32)
        settings["top_p"] = np.array([draw.params.top_p for draw in draws], np.float32)
        settings["seeds"] = np.array([(draw.seed, draw.number) for draw in draws], np.int64)
    histories = [_history(draw) for draw in draws]
    if any(histories):
        settings["repetition_penalty"] = np.array(
            [draw.params.repetition_penalty for draw in draws], np.float32
        )
        settings["history"] = np.full((len(draws), max(map(len, histories))), -1, np.int32)
        for row, history in zip(settings["history"], histories, strict=True):
            row[: len(history)] = history
    return settings


def _with_offsets(logits: paddle.Tensor, draws: Sequence[Draw], device: Device) -> paddle.Tensor:
    """The repetition penalty comes first, or it would rescale the offsets. A token with a finite
    offset is in the answer, so that penalty applies to it."""
    rows = np.repeat(np.arange(len(draws)), [len(draw.offsets) for draw in draws])
    tokens = np.array([token for draw in draws for token in draw.offsets])
    offsets = np.array([offset for draw in draws for offset in draw.offsets.values()], np.float32)
    places = [device.tensor(rows), device.tensor(tokens)]
    penalties = np.array([draw.params.repetition_penalty for draw in draws], np.float32)
    if (penalties == 1).all():
        return paddle.index_put(logits, places, device.tensor(offsets), accumulate=True)
    values, penalty = (
        paddle.gather_nd(logits, paddle.stack(places, 1)),
        device.tensor(penalties[rows]),
    )
    penalized = paddle.where(values > 0, values / penalty, values * penalty)
    return paddle.index_put(logits, places, penalized + device.tensor(offsets))


def sample(logits: paddle.Tensor, draws: Sequence[Draw], device: Device) -> list[Drawn]:
    """Log-probabilities are those of the unmodified logits."""
    changed = np.array([bool(draw.offsets) for draw in draws])
    settings = {name: device.tensor(values) for name, values in _settings(draws).items()}
    ids, reported = ops.sample(
        _with_offsets(logits, draws, device) if changed.any() else logits, **settings
    )
    tokens, logprobs, chosen = ids.numpy(), reported.numpy(), np.zeros(len(draws))
    alternatives: list[Alternatives] = [()] * len(draws)
    most = min(max(draw.params.top_logprobs for draw in draws), logits.shape[1])

    def logits_of(picked: np.ndarray) -> np.ndarray:
        return paddle.index_sample(logits, device.tensor(np.maximum(picked, 0)[:, None])).numpy()[
            :, 0
        ]

    if most or any(draw.params.logprobs for draw in draws):
        chosen = logits_of(tokens)
        if most or changed.any():
            best, best_logprobs = (result.numpy() for result in ops.sample(logits))
            log_totals = logits_of(best) - best_logprobs
            logprobs = np.where(changed, chosen - log_totals, logprobs)
        if most:
            values, places = (result.numpy() for result in paddle.topk(logits, most))
            alternatives = [
                tuple(zip(row.tolist(), scores.tolist(), strict=True))[: draw.params.top_logprobs]
                for draw, row, scores in zip(
                    draws, places, values - log_totals[:, None], strict=True
                )
            ]
    return list(map(Drawn, tokens.tolist(), logprobs.tolist(), chosen.tolist(), alternatives))
