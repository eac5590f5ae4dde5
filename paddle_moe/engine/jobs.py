"""A request as its caller sees it: the engine's outputs, gathered into a result."""

from collections.abc import Callable, Sequence

import numpy as np

from paddle_moe.engine.requests import Alternatives, Completion, FinishReason, Request, StepOutput
from paddle_moe.text.detokenizer import IncrementalDetokenizer


class Job:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None
        self.listener: Callable[[StepOutput], None] = lambda _: None

    def receive(self, output: StepOutput) -> None:
        """Sets `finish_reason` last, as another thread may be waiting for it."""
        self.listener(output)
        self.error = output.error
        self.finish_reason = output.finish_reason

    def fail(self, error: str) -> None:
        self.receive(StepOutput(self.request.id, finish_reason="error", error=error))


class GenerationJob(Job):
    def __init__(
        self, request: Request, text: IncrementalDetokenizer | None, context: Sequence[int] = ()
    ) -> None:
        """`context` is the prompt if the answer continues its text, and empty for a reply."""
        super().__init__(request)
        self.context = context
        self.pieces: list[str] = []
        self._text = text
        self._token_ids: list[int] = []
        self._logprobs: list[float] | None = (
            [] if request.params and request.params.logprobs else None
        )
        self._top_logprobs: list[Alternatives] = []
        self._cached_tokens = 0
        self.met_stop_token = False

    def receive(self, output: StepOutput) -> None:
        self.met_stop_token = output.finish_reason == "stop"
        if output.token_id is not None:
            self._token_ids.append(output.token_id)
            self._cached_tokens = output.cached_tokens
            if output.top_logprobs:
                self._top_logprobs.append(output.top_logprobs)
            if self._logprobs is not None:
                self._logprobs.append(output.logprob)
        if self._text:
            push = self._text.push_special if self.met_stop_token else self._text.push
            piece = "" if output.token_id is None else push(output.token_id)
            if output.finish_reason:
                piece += self._text.finish()
            if piece:
                self.pieces.append(piece)
            if self._text.stopped and not output.error:
                output = output._replace(finish_reason="stop")
        super().receive(output)

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        return Completion(
            text="".join(self.pieces),
            token_ids=self._token_ids,
            finish_reason=self.finish_reason,
            prompt_token_ids=self.request.prompt,
            logprobs=self._logprobs,
            cached_tokens=self._cached_tokens,
            error=self.error,
            top_logprobs=self._top_logprobs or None,
        )


class LogitsJob(Job):
    def __init__(self, request: Request, vocabulary: int) -> None:
        super().__init__(request)
        self.logits = np.empty((len(request.prompt), vocabulary), np.float32)

    def receive(self, output: StepOutput) -> None:
        if output.logits is not None:
            self.logits[output.first_position :][: len(output.logits)] = output.logits
        super().receive(output)


def join_group(jobs: Sequence[Job]) -> None:
    """Has the scheduler count these as one caller's."""
    for job in jobs:
        job.request = job.request._replace(group=jobs[0].request.id)
