"""Tokenises and validates the prompts of `LLM` and of the server, and makes jobs of them."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from paddle_moe import host, ops
from paddle_moe.config import ModelFolder
from paddle_moe.engine.engine import Limits
from paddle_moe.engine.jobs import GenerationJob, LogitsJob
from paddle_moe.engine.requests import MAX_LOGITS_CHUNK, Request, SamplingParams, derive_seed
from paddle_moe.text.detokenizer import IncrementalDetokenizer
from paddle_moe.text.messages import Messages
from paddle_moe.text.tokenizer import Tokenizer


class JobBuilder:
    """Builds jobs on the caller's thread, and raises ValueError for an invalid prompt."""

    def __init__(
        self,
        folder: ModelFolder,
        tokenizer: Tokenizer | None,
        limits: Limits,
        defaults: dict[str, Any],
    ) -> None:
        self._folder, self._tokenizer, self._limits = folder, tokenizer, limits
        self._sampling_defaults, self._request_ids = defaults, itertools.count()

    def from_prompt(
        self, prompt: Any, params: SamplingParams | None, n: int = 1
    ) -> list[GenerationJob]:
        """`n` samples of the continuation of a string or of token ids."""
        token_ids = self._token_ids(prompt)
        return self._samples(token_ids, params, n, context=token_ids)

    def from_messages(
        self,
        messages: Messages,
        params: SamplingParams | None,
        variables: dict[str, Any],
        n: int = 1,
    ) -> list[GenerationJob]:
        """`n` samples of the reply to a conversation. `variables` go to the chat template."""
        tokenizer = self.require_tokenizer("chat")
        ids = tokenizer.encode_chat(messages, variables, inspect=self._check_text_length)
        return self._samples(ids, params, n, ids if variables.get("continue_final_message") else [])

    def from_prompt_or_failed(self, prompt: Any, params: SamplingParams | None) -> GenerationJob:
        """Like `from_prompt`, but an invalid prompt gives a failed job instead of raising."""
        try:
            return self.from_prompt(prompt, params)[0]
        except ValueError as error:
            job = GenerationJob(Request(next(self._request_ids), [], params), None)
            job.finish_reason, job.error = "error", str(error)
            return job

    def for_logits(self, prompt: Any) -> LogitsJob:
        request = self._request(self._token_ids(prompt), None)
        num_tokens, vocab_size = len(request.prompt), self._limits.vocab_size
        rows = num_tokens + 2 * min(num_tokens, MAX_LOGITS_CHUNK)  # plus a step's buffers
        purpose = f"the logits of {num_tokens} tokens"
        host.require_memory(4 * rows * vocab_size, host.available_memory(), purpose)
        return LogitsJob(request, vocab_size)

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError(
                f"{purpose} needs a tokenizer, such as tokenizer.json, which {self._folder} lacks"
            )
        return self._tokenizer

    def _check_text_length(self, text: str) -> None:
        if self.require_tokenizer("text").surely_exceeds(text, self._limits.max_length):
            raise ValueError(
                f"the prompt has {len(text)} characters, but {self._limits.max_length_reason} "
                f"allows {self._limits.max_length} tokens"
            )

    def _token_ids(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            self._check_text_length(prompt)
            return self.require_tokenizer("text").encode(prompt) if prompt else []
        try:
            if isinstance(prompt, bytes | Mapping):
                raise TypeError(f"got {type(prompt).__name__}")
            return [operator.index(token) for token in prompt]
        except TypeError as error:
            raise ValueError(f"a prompt must be a string or a list of token ids: {error}") from None

    def _request(self, token_ids: list[int], params: SamplingParams | None) -> Request:
        request = Request(next(self._request_ids), token_ids, params)
        self._limits.check(request)
        return request

    def _samples(
        self, token_ids: list[int], params: SamplingParams | None, n: int, context: Sequence[int]
    ) -> list[GenerationJob]:
        """`context` is the prompt if the output continues its text, and is empty for a reply."""
        params = SamplingParams(**self._sampling_defaults) if params is None else params
        if not isinstance(params, SamplingParams):
            raise TypeError(f"params must be a SamplingParams, got {type(params).__name__}")
        tokenizer = self.require_tokenizer("stop") if params.stop else self._tokenizer
        jobs = []
        for index in range(n):
            own = replace(params, seed=derive_seed(params.seed, index)) if index else params
            request, detokenizer = self._request(token_ids, own), None
            if tokenizer:
                specials = tokenizer.special_tokens_in(own.stop)
                detokenizer = IncrementalDetokenizer(tokenizer.decode, own.stop, context, specials)
            jobs.append(GenerationJob(request, detokenizer))
        if len(token_ids) > ops.CACHE_BLOCK_TOKENS:
            jobs[0].followers += jobs[1:]
        return jobs
