"""The plain data that goes into and comes out of the engine."""

import hashlib
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

FinishReason = Literal["stop", "length", "error"]
# Of a request for logits, each of whose tokens takes a row as wide as the vocabulary.
SCORED_TOKENS_PER_STEP = 512
MOST_TOP_LOGPROBS = 20
# (token id, log-probability), likeliest first.
Alternatives = tuple[tuple[int, float], ...]
OUT_OF_MEMORY = "a step ran out of memory"
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def check_integer(name: str, value: Any, lowest: int, highest: int = 2**31 - 1) -> None:
    is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not is_integer or not lowest <= value <= highest:
        raise ValueError(f"{name} must be an integer from {lowest} to {highest}, got {value!r}")


def derive_seed(seed: int | None, index: int) -> int | None:
    """For one of several answers. With seed + index, nearby seeds would share answers."""
    if seed is None or index == 0:
        return seed
    digest = hashlib.sha256(f"{seed} {index}".encode()).digest()
    return int.from_bytes(digest[:8], "little", signed=True)


def _check_number(name: str, value: Any, lowest: float, highest: float) -> None:
    if not isinstance(value, numbers.Real) or not lowest <= float(value) <= highest:
        raise ValueError(f"{name} must be a number from {lowest:g} to {highest:.3g}, got {value!r}")


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int | None = 64
    """New tokens at most; None goes on to the end of the context."""
    temperature: float = 0.0
    """0 is greedy."""
    top_k: int = 0
    """0 or -1 keeps every token."""
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    """Applies to the tokens of the prompt and of the answer."""
    seed: int | None = None
    stop: str | Sequence[str] = ()
    """Strings that end the answer and are left out of its text."""
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: bool = False
    min_tokens: int = 0
    """New tokens before which no EOS or stop token is drawn."""
    presence_penalty: float = 0.0
    """Taken from the logit of each token that the answer already has."""
    frequency_penalty: float = 0.0
    """The same, for each time that it has it."""
    top_logprobs: int = 0
    """The likeliest tokens to report at each position."""
    cache_salt: str = ""
    """Only requests with the same salt share cached prefixes."""

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            check_integer("max_tokens", self.max_tokens, 1)
        check_integer("min_tokens", self.min_tokens, 0)
        _check_number("temperature", self.temperature, 0, _FLOAT32_MAX)
        check_integer("top_k", self.top_k, -1)
        object.__setattr__(self, "top_k", max(self.top_k, 0))
        _check_number("top_p", self.top_p, 0, 1)
        _check_number("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        for name in ("presence_penalty", "frequency_penalty"):
            _check_number(name, getattr(self, name), -2, 2)
        check_integer("top_logprobs", self.top_logprobs, 0, MOST_TOP_LOGPROBS)
        if self.seed is not None:
            check_integer("seed", self.seed, -(2**63), 2**63 - 1)
        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
        if not all(isinstance(text, str) for text in stop):
            raise ValueError(f"stop must hold strings, got {self.stop!r}")
        object.__setattr__(self, "stop", tuple(filter(None, stop)))
        if not isinstance(self.cache_salt, str):
            raise ValueError(f"cache_salt must be a string, got {self.cache_salt!r}")
        object.__setattr__(self, "stop_token_ids", tuple(self.stop_token_ids or ()))
        for token in self.stop_token_ids:
            check_integer("each of stop_token_ids", token, 0)


@dataclass(frozen=True)
class Completion:
    text: str
    """Empty if the model has no tokenizer."""
    token_ids: list[int]
    """Includes the token that ended the answer."""
    finish_reason: FinishReason
    prompt_token_ids: list[int]
    logprobs: list[float] | None = None
    """Of each of `token_ids` under the model's unmodified distribution, if asked for."""
    cached_tokens: int = 0
    """Prompt tokens that came from the prefix cache."""
    error: str | None = None
    top_logprobs: list[Alternatives] | None = None


class Token(NamedTuple):
    prompt_index: int
    id: int
    logprob: float
    logit: float
    """Like `logprob`, it is valid only if the request asked for `logprobs`."""
    finish_reason: FinishReason | None


class Request(NamedTuple):
    id: int
    prompt: list[int]
    params: SamplingParams | None
    """None asks for the logits of every prompt token instead of an answer."""
    group: int = 0
    """The same for the prompts of one call, which together get one fair share of the batch."""


class StepOutput(NamedTuple):
    """What one step did for one request."""

    request_id: int
    token_id: int | None = None
    logprob: float = 0.0
    finish_reason: FinishReason | None = None
    error: str | None = None
    cached_tokens: int = 0
    logits: np.ndarray | None = None
    first_position: int = 0
    """Of `logits`."""
    logit: float = 0.0
    """Of `token_id`."""
    top_logprobs: Alternatives = ()


class Status(NamedTuple):
    waiting: int
    running: int
    held_blocks: int
    blocks: int
    preemptions: int
    expert_tokens: dict[int, np.ndarray]
    """By layer; empty without `count_expert_tokens`."""
