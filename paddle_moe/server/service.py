"""Requests on their way through the engine, as the event loop sees them."""

import asyncio
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from paddle_moe import ops
from paddle_moe.engine.jobs import GenerationJob
from paddle_moe.engine.llm import LLM
from paddle_moe.engine.requests import StepOutput
from paddle_moe.server.bodies import Body, ChatBody
from paddle_moe.server.engine_thread import EngineThread
from paddle_moe.server.errors import ApiError
from paddle_moe.server.metrics import Metrics
from paddle_moe.server.settings import Settings

# These are tokenised one at a time, so that small ones never wait behind them.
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
        self._tokenising, self._for_large_bodies = 0, ThreadPoolExecutor(1)
        self.loop = asyncio.get_running_loop()
        self.engine = EngineThread(llm.driver, self._from_engine_thread)

    def _from_engine_thread(self, failure: str) -> None:
        self.loop.call_soon_threadsafe(self._fail, failure)

    def _fail(self, failure: str) -> None:
        self.failure = failure
        for generation in list(self.generations):
            generation.end(ApiError(503, failure))

    @property
    def load(self) -> int:
        """The choices that have been accepted and have not ended."""
        return self._tokenising + sum(len(each.unfinished) for each in self.generations)

    def require_room(self, choices: int) -> None:
        if self.failure:
            raise ApiError(503, self.failure)
        most = min(self.settings.max_choices, self.settings.max_queue)
        if choices > most:
            raise ApiError(400, f"n, for all prompts together, must be at most {most}", "n")
        if self.load + choices > self.settings.max_queue:
            raise ApiError(
                429, f"the queue of {self.settings.max_queue} is full", code="queue_full"
            )

    async def start(self, body: Body, size: int, arrival: float) -> "Generation":
        self.require_room(body.choices)
        self._tokenising += body.choices
        try:
            threads = self._for_large_bodies if size > _LARGE_BODY_BYTES else None
            jobs = await self.loop.run_in_executor(threads, self._jobs, body)
        except ValueError as error:
            first_word = str(error).split()[0]
            raise ApiError(
                400, str(error), first_word if first_word in type(body).model_fields else None
            ) from None
        finally:
            self._tokenising -= body.choices
        self.require_room(0)  # the engine may have failed meanwhile
        return Generation(self, jobs, body.n, arrival)

    def _jobs(self, body: Body) -> list[GenerationJob]:
        is_chat = isinstance(body, ChatBody)
        return [
            self.llm.twin_job(first, body.params(choice), is_chat=is_chat) if choice else first
            for first in body.first_jobs(self.llm)
            for choice in range(body.n)
        ]


class Generation:
    """The choices of one request: `n` for each of its prompts."""

    def __init__(self, service: Service, jobs: list[GenerationJob], n: int, arrival: float) -> None:
        self._service, self._jobs, self._arrival = service, jobs, arrival
        self._deltas: asyncio.Queue[Delta | ApiError] = asyncio.Queue()
        self._latest: dict[int, float] = {}
        self.unfinished = set(range(len(jobs)))
        self.prompt_tokens = sum(len(job.request.prompt) for job in jobs[::n])
        self.completion_tokens = self.cached_tokens = 0
        self._followers: dict[int, list[GenerationJob]] = {}
        for choice, job in enumerate(jobs):
            job.listener = partial(self._hear, choice)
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
        delta = Delta(choice, text, output, output.finish_reason != "stop" or job.met_stop_string)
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
            return self.end(ApiError(500, output.error))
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
