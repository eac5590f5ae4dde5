"""Gathers each request's settings for the sampling op."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from paddle_moe import ops
from paddle_moe.engine.requests import SamplingParams
from paddle_moe.ops.device import Device
from paddle_moe.ops.native import paddle


class Draw(NamedTuple):
    params: SamplingParams
    seed: int
    tokens: list[int]
    drafts: tuple[int, ...]
    banned: Collection[int]

    @property
    def number(self) -> int:
        """The token's position, which batching, pre-emption and speculation cannot change."""
        return len(self.tokens) + len(self.drafts)


def sample(
    logits: paddle.Tensor, draws: Sequence[Draw], device: Device
) -> list[tuple[int, float, float]]:
    """(token, log-probability, logit) for each row; the token is -1 if the row is not finite."""
    settings = {}
    if any(draw.params.temperature for draw in draws):
        settings["temperature"] = np.array([draw.params.temperature for draw in draws], np.float32)
        settings["top_k"] = np.array([draw.params.top_k for draw in draws], np.int32)
        settings["top_p"] = np.array([draw.params.top_p for draw in draws], np.float32)
        settings["seeds"] = np.array([(draw.seed, draw.number) for draw in draws], np.int64)
    histories = [
        [*draw.tokens, *draw.drafts] if draw.params.repetition_penalty != 1 else []
        for draw in draws
    ]
    if any(histories):
        settings["repetition_penalty"] = np.array(
            [draw.params.repetition_penalty for draw in draws], np.float32
        )
        settings["history"] = np.full((len(draws), max(map(len, histories))), -1, np.int32)
        for row, history in zip(settings["history"], histories, strict=True):
            row[: len(history)] = history
    banned = [(row, token) for row, draw in enumerate(draws) for token in draw.banned]
    allowed = logits
    if banned:
        places = [device.tensor(np.array(axis)) for axis in zip(*banned, strict=True)]
        allowed = paddle.index_put(
            logits, places, device.tensor(np.full(1, -np.inf, np.float32)), accumulate=True
        )
    ids, logprobs = ops.sample(
        allowed, **{name: device.tensor(values) for name, values in settings.items()}
    )
    tokens, chosen = ids.numpy(), np.zeros(len(draws))
    if any(draw.params.logprobs for draw in draws):
        picked = paddle.index_sample(logits, device.tensor(np.maximum(tokens, 0)[:, None]))[:, 0]
        chosen = picked.numpy()
        if banned:
            changed = device.tensor(np.array([bool(draw.banned) for draw in draws]))
            logprobs = paddle.where(changed, picked - paddle.logsumexp(logits, axis=1), logprobs)
    return list(zip(tokens.tolist(), logprobs.numpy().tolist(), chosen.tolist(), strict=True))
