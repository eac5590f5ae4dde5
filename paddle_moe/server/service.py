"""Requests on their way through the engine, as the event loop sees them."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from paddle_moe import ops
from paddle_moe.engine.jobs import GenerationJob, join_group
from paddle_moe.engine.llm import LLM
from paddle_moe.engine.requests import OUT_OF_MEMORY, StepOutput
from paddle_moe.server.bodies import Body, ReplyForm, parse
from paddle_moe.server.engine_thread import LOG, EngineThread
from paddle_moe.server.errors import ApiError
from paddle_moe.server.metrics import Metrics
from paddle_moe.server.settings import Settings

# These are parsed and tokenised one at a time, so that small ones never wait behind them.
_LARGE_BODY_BYTES = 1 << 16


class Delta(NamedTuple):
    choice: int
    text: str
    output: StepOutput
    is_text_token: bool
    """False for the EOS or stop token that ended the choice."""


class Service:
    def __init__(self, llm: LLM, settings: Settings) -> None:
        self.llm, self.settings, self.metrics = llm, settings, Metrics()
        self.failure: str | None = None
        self.generations: set[Generation] = set()
        self._closed: str | None = None
        self._arriving = self._arriving_bytes = 0
        self._for_large_bodies = ThreadPoolExecutor(1)
        self.loop = asyncio.get_running_loop()
        self.engine = EngineThread(llm.driver, self._from_engine_thread)

    def _from_engine_thread(self, failure: str) -> None:
        self.loop.call_soon_threadsafe(self._fail, failure)

    def _fail(self, failure: str) -> None:
        self.failure = failure
        self.end_all(failure)

    def end_all(self, reason: str) -> None:
        """Also refuses any later request."""
        self._closed = self._closed or reason
        for generation in list(self.generations):
            generation.end(ApiError(503, reason))

    @property
    def load(self) -> int:
        """The choices that have not ended, and one for each request that is still arriving."""
        return self._arriving + sum(len(each.unfinished) for each in self.generations)

    def require_model(self, name: str | None) -> None:
        if name not in (None, self.settings.model_name):
            message = f"this server has only the model {self.settings.model_name}"
            raise ApiError(404, message, "model", "model_not_found")

    def _require_room(self, choices: int) -> None:
        if self._closed:
            raise ApiError(503, self._closed)
        if self.load + choices > self.settings.max_queue:
            raise _full(f"the queue of {self.settings.max_queue} is full")

    @contextmanager
    def arrival(self) -> Iterator[Callable[[int], None]]:
        """Counts a request toward the limits while its body is received and prepared. The function
        that it gives takes the bytes received so far."""
        self._require_room(1)
        counted = 0

        def count(size: int) -> None:
            nonlocal counted
            if size > _LARGE_BODY_BYTES:
                self._arriving_bytes += size - counted
                counted = size
                if self._arriving_bytes > (limit := self.settings.max_arriving_bytes):
                    raise _full(f"large bodies of {limit} bytes in all may arrive at once")

        self._arriving += 1
        try:
            yield count
        finally:
            self._arriving -= 1
            self._arriving_bytes -= counted

    async def prepare(
        self, kind: type[Body], data: bytes, api_key: str
    ) -> tuple[ReplyForm, list[GenerationJob]]:
        """In other threads, a prompt at a time, so that cancelling it soon ends the work."""
        threads = self._for_large_bodies if len(data) > _LARGE_BODY_BYTES else None
        body = await self.loop.run_in_executor(threads, parse, kind, data)
        self.require_model(body.model)
        if body.choices > (most := min(self.settings.max_choices, self.settings.max_queue)):
            raise ApiError(400, f"n, for all prompts together, must be at most {most}", "n")
        self._require_room(body.choices - 1)
        jobs: list[GenerationJob] = []
        try:
            for index in range(body.choices // body.n):
                jobs += await self.loop.run_in_executor(
                    threads, body.jobs, self.llm, index, api_key
                )
        except ValueError as error:
            first_word = str(error).split()[0]
            raise ApiError(
                400, str(error), first_word if first_word in kind.model_fields else None
            ) from None
        return body.reply_form(), jobs

    def start(self, jobs: list[GenerationJob], n: int, arrival: float) -> "Generation":
        self._require_room(len(jobs))
        tokens, limit = sum(len(job.request.prompt) for job in jobs), self.settings.max_queue_tokens
        if tokens > limit:
            raise ApiError(400, f"n times the prompts' tokens must be at most {limit}", "n")
        if tokens + sum(each.n * each.prompt_tokens for each in self.generations) > limit:
            raise _full(f"the queue of {limit} prompt tokens is full")
        return Generation(self, jobs, n, arrival)


def _full(message: str) -> ApiError:
    return ApiError(429, message, code="queue_full")


class Generation:
    """The choices of one request: `n` for each of its prompts."""

    def __init__(self, service: Service, jobs: list[GenerationJob], n: int, arrival: float) -> None:
        self._service, self._jobs, self._arrival = service, jobs, arrival
        self.n = n
        self._deltas: asyncio.Queue[Delta | ApiError] = asyncio.Queue()
        self._latest: dict[int, float] = {}
        self.unfinished = set(range(len(jobs)))
        self.prompt_tokens = sum(len(job.request.prompt) for job in jobs[::n])
        self.completion_tokens = self.cached_tokens = 0
        self._followers: dict[int, list[GenerationJob]] = {}
        for choice, job in enumerate(jobs):
            job.listener = partial(self._hear, choice)
        join_group(jobs)
        service.generations.add(self)
        service.metrics.prompt_tokens.inc(self.prompt_tokens)
        for first in range(0, len(jobs), n):
            # The others wait for the first's prompt to be in the prefix cache.
            together = 1 if len(jobs[first].request.prompt) > ops.CACHE_BLOCK_TOKENS else n
            service.engine.submit(jobs[first : first + together])
            self._followers[first] = jobs[first + together : first + n]

    async def __aiter__(self) -> AsyncIterator[Delta]:
        endings = 0
        while endings < len(self._jobs):
            delta = await self._deltas.get()
            if isinstance(delta, ApiError):
                raise delta
            endings += delta.output.finish_reason is not None
            yield delta

    def end(self, error: ApiError) -> None:
        """Frees whatever work is left. A reader gets `error` if there was any."""
        self._service.generations.discard(self)
        if self.unfinished:
            reason = "error" if error.status >= 500 else "abandoned"
            self._service.metrics.endings.labels(reason).inc(len(self.unfinished))
            self.unfinished.clear()
            self._service.engine.cancel(self._jobs)
            self._deltas.put_nowait(error)

    def _hear(self, choice: int, output: StepOutput) -> None:
        """On the engine's thread."""
        job = self._jobs[choice]
        text = "".join(job.pieces)
        job.pieces.clear()
        delta = Delta(choice, text, output, not job.met_stop_token)
        self._service.loop.call_soon_threadsafe(self._receive, delta)

    def _receive(self, delta: Delta) -> None:
        choice, output, metrics, now = (
            delta.choice,
            delta.output,
            self._service.metrics,
            time.monotonic(),
        )
        if choice not in self.unfinished:
            return
        if output.error:
            status = 503 if output.error.startswith(OUT_OF_MEMORY) else 500
            LOG.error("a request has failed: %s", output.error)
            return self.end(ApiError(status, output.error))
        if choice in self._latest:
            metrics.next_token.observe(now - self._latest[choice])
        else:
            metrics.first_token.observe(now - self._arrival)
        if choice in self._followers:
            self.cached_tokens += output.cached_tokens
            self._service.engine.submit(self._followers.pop(choice))
        self._latest[choice] = now
        self.completion_tokens += 1
        metrics.generated_tokens.inc()
        if output.finish_reason:
            self.unfinished.remove(choice)
            metrics.endings.labels(output.finish_reason).inc()
        self._deltas.put_nowait(delta)
