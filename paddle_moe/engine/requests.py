"""The plain data that goes into and comes out of the engine."""

import hashlib
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

FinishReason = Literal["stop", "length", "error"]
# The maximum prefill chunk of a request for logits, as each token takes vocab_size floats.
MAX_LOGITS_CHUNK = 512
MAX_TOP_LOGPROBS = 20
# The top logprobs at one position, as (token id, log-probability), most likely first.
TopLogprobs = tuple[tuple[int, float], ...]
OUT_OF_MEMORY = "a step ran out of memory"
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def check_integer(name: str, value: Any, low: int, high: int = 2**31 - 1) -> None:
    is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not is_integer or not low <= value <= high:
        raise ValueError(f"{name} must be an integer from {low} to {high}, got {value!r}")


def derive_seed(seed: int | None, index: int) -> int | None:
    """The seed of sample `index`. It is hashed, or nearby seeds would share their samples."""
    if seed is None or index == 0:
        return seed
    digest = hashlib.sha256(f"{seed} {index}".encode()).digest()
    return int.from_bytes(digest[:8], "little", signed=True)


def _check_number(name: str, value: Any, low: float, high: float) -> None:
    if not isinstance(value, numbers.Real) or not low <= float(value) <= high:
        raise ValueError(f"{name} must be a number from {low:g} to {high:.3g}, got {value!r}")


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int | None = 64
    """The maximum number of tokens to generate. None generates until the context is full."""
    temperature: float = 0.0
    """The logits are divided by this. 0 means greedy decoding."""
    top_k: int = 0
    """Sample only from the k most likely tokens. 0 or -1 keeps every token."""
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    """Values above 1 discourage the tokens that appear in the prompt or in the output so far."""
    seed: int | None = None
    stop: str | Sequence[str] = ()
    """Strings that end generation. They are left out of the text."""
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: bool = False
    min_tokens: int = 0
    """The number of tokens to generate before an EOS or stop token may be sampled."""
    presence_penalty: float = 0.0
    """Subtracted once from the logit of every token that appears in the output so far."""
    frequency_penalty: float = 0.0
    """Subtracted from a token's logit once for each time it appears in the output so far."""
    top_logprobs: int = 0
    """The number of most likely tokens to report at each position, with their logprobs."""
    cache_salt: str = ""
    """Only requests with the same salt share blocks of the prefix cache."""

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
        check_integer("top_logprobs", self.top_logprobs, 0, MAX_TOP_LOGPROBS)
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
    """The generated text. It is empty if the model has no tokenizer."""
    token_ids: list[int]
    """The generated tokens, including the EOS or stop token that ended them."""
    finish_reason: FinishReason
    prompt_token_ids: list[int]
    logprobs: list[float] | None = None
    """Each token's log-probability before penalties and temperature, if `logprobs` was set."""
    cached_tokens: int = 0
    """The number of prompt tokens that came from the prefix cache."""
    error: str | None = None
    top_logprobs: list[TopLogprobs] | None = None


class Token(NamedTuple):
    prompt_index: int
    id: int
    logprob: float
    logit: float
    """`logit` and `logprob` are valid only if the request set `logprobs`."""
    finish_reason: FinishReason | None


class Request(NamedTuple):
    id: int
    prompt: list[int]
    params: SamplingParams | None
    """None asks for the logits of every prompt token instead of generated tokens."""
    group: int = 0
    """The requests of one call have the same group, and get one fair share of the batch."""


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
    """The position in the prompt of the first row of `logits`."""
    logit: float = 0.0
    """The logit of `token_id`."""
    top_logprobs: TopLogprobs = ()


class Status(NamedTuple):
    waiting: int
    running: int
    held_blocks: int
    blocks: int
    preemptions: int
    expert_tokens: dict[int, np.ndarray]
    """The tokens routed to each expert, by layer. It is empty without `count_expert_tokens`."""
