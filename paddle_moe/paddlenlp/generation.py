"""Converts PaddleNLP's generation options and padded batches to the engine's requests."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from paddlenlp.generation import GenerationConfig
from paddlenlp.generation.configuration_utils import DEFAULT_MAX_NEW_TOKENS

from paddle_moe.engine.requests import SamplingParams, Token
from paddle_moe.ops.native import paddle


def refuse(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"paddle_moe's model does not support {what}. For that, load PaddleNLP's own class and "
        "pass it to paddle_moe.paddlenlp.accelerate"
    )


def _flatten(ids: Any) -> list[int]:
    if isinstance(ids, list | tuple):
        return [token for part in ids for token in _flatten(part)]
    return [] if ids is None else [int(ids)]


class GenerateOptions:
    """The options of one `generate` call."""

    def __init__(self, given: GenerationConfig, model_config: Any) -> None:
        def setting(name: str) -> Any:
            value = getattr(given, name)
            return model_config.get(name) if value is None else value

        if given.decode_strategy not in ("greedy_search", "sampling"):
            raise refuse(f"decode_strategy {given.decode_strategy!r}")
        for name in ("no_repeat_ngram_size", "fast_ptq_sampling"):
            if setting(name):
                raise refuse(name)
        for name in ("forced_bos_token_id", "forced_eos_token_id"):
            if setting(name) is not None:
                raise refuse(name)
        self.greedy: bool = given.decode_strategy == "greedy_search"
        self.num_return_sequences: int = given.num_return_sequences
        if self.greedy and self.num_return_sequences > 1:
            raise ValueError("num_return_sequences must be 1 for greedy_search")
        self.keeps_prompt: bool = not given.trunc_input
        self.bos_token_id: int | None = setting("bos_token_id")
        self.eos_token_ids = _flatten(setting("eos_token_id"))
        self.pad_token_id: int | None = setting("pad_token_id")
        # `max_length` and `min_length` are older names, and count new tokens too.
        is_default = given.max_new_tokens == DEFAULT_MAX_NEW_TOKENS
        self.params = SamplingParams(
            max_tokens=(is_default and given.max_length) or given.max_new_tokens,
            min_tokens=given.min_new_tokens or given.min_length or 0,
            repetition_penalty=given.repetition_penalty or 1.0,
            stop_token_ids=self.eos_token_ids,
            ignore_eos=True,
            logprobs=True,
        )
        if not self.greedy:
            self.params = replace(
                self.params,
                temperature=1.0 if given.temperature is None else given.temperature,
                top_k=given.top_k or 0,
                top_p=1.0 if given.top_p is None else given.top_p,
            )

    def seeded_params(self, count: int) -> list[SamplingParams]:
        """The seeds come from Paddle's generator, so `paddle.seed` makes sampling repeatable."""
        if self.greedy:
            return [self.params] * count
        seeds = paddle.randint(0, 2**31 - 1, [count]).tolist()
        return [replace(self.params, seed=seed) for seed in seeds]

    def score(self, token: Token, earlier: list[int]) -> float:
        """PaddleNLP averages log-probabilities when it samples, and otherwise logits."""
        if not self.greedy:
            return token.logprob
        penalty = self.params.repetition_penalty
        if penalty == 1 or token.id not in earlier:
            return token.logit
        return token.logit / penalty if token.logit > 0 else token.logit * penalty


def as_array(name: str, value: Any, shape: tuple[int, ...] | None = None) -> np.ndarray:
    array = np.asarray(value.numpy() if isinstance(value, paddle.Tensor) else value)
    if array.ndim != 2 or array.shape != (shape or array.shape) or not array.size:
        raise ValueError(f"{name} must have shape [batch, tokens], got {list(array.shape)}")
    return array


def real_tokens(ids: np.ndarray, attention_mask: Any, position_ids: Any) -> np.ndarray:
    """A mask that is true for the tokens of a batch that are not padding."""
    real = np.ones(ids.shape, bool)
    if attention_mask is not None:
        real = as_array("attention_mask", attention_mask, ids.shape) != 0
    if position_ids is not None:
        # RoPE is relative, so it does not matter where a row's positions start.
        positions = np.broadcast_to(as_array("position_ids", position_ids), ids.shape)
        if any((np.diff(row[keep]) != 1).any() for row, keep in zip(positions, real, strict=True)):
            raise refuse("position_ids that do not rise by one from each real token to the next")
    return real


def by_step(tokens: Iterable[Token], rows: int) -> Iterator[list[Token | None]]:
    """Yields the next token of every row, with None for a row that has finished."""
    waiting: list[deque[Token]] = [deque() for _ in range(rows)]
    ended = [False] * rows
    for token in tokens:
        waiting[token.prompt_index].append(token)
        ended[token.prompt_index] = token.finish_reason is not None
        while any(waiting) and all(queue or end for queue, end in zip(waiting, ended, strict=True)):
            yield [queue.popleft() if queue else None for queue in waiting]
