"""A job holds a request, and accumulates the engine's outputs for it into a result."""

from typing import NamedTuple

import numpy as np

from paddle_moe.engine.requests import Completion, FinishReason, Request, StepOutput, TopLogprobs
from paddle_moe.text.detokenizer import IncrementalDetokenizer


class Delta(NamedTuple):
    """One output of the engine, with the text that it adds to the completion."""

    job_index: int
    output: StepOutput
    text: str = ""
    is_stop_token: bool = False


class Job:
    """From `submit` until a job's last delta, only the engine's thread may touch the job."""

    def __init__(self, request: Request) -> None:
        self.request, self.num_prompt_tokens = request, len(request.prompt)
        self.followers: list[Job] = []
        """Jobs that start after this one's first output, to find its prompt in the prefix cache."""
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None

    def receive(self, index: int, output: StepOutput) -> Delta:
        self.finish_reason, self.error = output.finish_reason, output.error
        return Delta(index, output)


class GenerationJob(Job):
    def __init__(self, request: Request, detokenizer: IncrementalDetokenizer | None) -> None:
        super().__init__(request)
        self._detokenizer = detokenizer
        self._pieces: list[str] = []
        self._token_ids: list[int] = []
        self._logprobs: list[float] = []
        self._top_logprobs: list[TopLogprobs] = []
        self._cached_tokens = 0
        self._wants_logprobs = bool(request.params and request.params.logprobs)

    def receive(self, index: int, output: StepOutput) -> Delta:
        text, is_stop_token = "", output.finish_reason == "stop"
        if output.token_id is not None:
            self._token_ids.append(output.token_id)
            self._cached_tokens = output.cached_tokens
            if output.top_logprobs:
                self._top_logprobs.append(output.top_logprobs)
            if self._wants_logprobs:
                self._logprobs.append(output.logprob)
        if detokenizer := self._detokenizer:
            push = detokenizer.push_special if is_stop_token else detokenizer.push
            text = "" if output.token_id is None else push(output.token_id)
            if output.finish_reason:
                text += detokenizer.finish()
            self._pieces.append(text)
            if detokenizer.stopped and not output.error:
                output = output._replace(finish_reason="stop")
        self.finish_reason, self.error = output.finish_reason, output.error
        return Delta(index, output, text, is_stop_token)

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        return Completion(
            text="".join(self._pieces),
            token_ids=self._token_ids,
            finish_reason=self.finish_reason,
            prompt_token_ids=self.request.prompt,
            logprobs=self._logprobs if self._wants_logprobs else None,
            cached_tokens=self._cached_tokens,
            error=self.error,
            top_logprobs=self._top_logprobs or None,
        )


class LogitsJob(Job):
    def __init__(self, request: Request, vocab_size: int) -> None:
        super().__init__(request)
        self.logits = np.empty((len(request.prompt), vocab_size), np.float32)

    def receive(self, index: int, output: StepOutput) -> Delta:
        if output.logits is not None:
            self.logits[output.first_position :][: len(output.logits)] = output.logits
        return super().receive(index, output)
