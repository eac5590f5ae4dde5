"""Admits requests within the server's limits, and passes their output to the event loop."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from paddle_moe.engine.client import Delivery, Handle, Listener
from paddle_moe.engine.jobs import Delta, Job
from paddle_moe.engine.llm import LLM
from paddle_moe.engine.requests import OUT_OF_MEMORY, SamplingParams, Status
from paddle_moe.parallel.launch.errors import describe_error
from paddle_moe.server.bodies import Body, ReplyOptions, parse
from paddle_moe.server.config import ServerConfig
from paddle_moe.server.errors import ApiError
from paddle_moe.server.metrics import Metrics

_LOG = logging.getLogger("uvicorn.error")
# Larger bodies are parsed and tokenised on a thread of their own, so small bodies do not wait.
_LARGE_BODY_BYTES = 1 << 16
# The large bodies being received or tokenised may together take this many times `max_body_bytes`.
_MAX_ARRIVING_BODIES = 8


class Service:
    def __init__(self, llm: LLM, config: ServerConfig) -> None:
        self.llm, self.config, self.metrics = llm, config, Metrics()
        self.failure: str | None = None
        self.generations: set[Generation] = set()
        self._closed: str | None = None
        self._arriving = self._arriving_bytes = 0
        self._for_large_bodies, self._for_status = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._is_probing = False
        self.loop = asyncio.get_running_loop()

    def submit(self, jobs: Sequence[Job], listener: Listener) -> Handle:
        """Submits the jobs so that `listener` is called on the event loop."""
        call: Callable[..., object] = self.loop.call_soon_threadsafe
        return self.llm.client.submit(jobs, streaming=True, listener=partial(call, listener))

    async def status(self) -> Status | None:
        """Returns None if the engine has failed."""
        try:
            if not self.failure:
                return await self.loop.run_in_executor(self._for_status, self.llm.status)
        except Exception as error:
            self._fail(error)
        return None

    def check_ranks(self) -> None:
        if not self._closed and (error := self.llm.client.engine.failure):
            self._fail(error)

    def recover(self, error: BaseException) -> None:
        """After a step has raised, asks for one token. If that raises too, the server exits."""
        self.check_ranks()
        if not (self._closed or self._is_probing):
            _LOG.error("a step has failed", exc_info=error)
            self._is_probing = True
            self.submit(self.llm.builder.from_prompt([0], SamplingParams(1)), self._end_probe)

    def _end_probe(self, delivery: Delivery) -> None:
        self._is_probing = False
        if isinstance(delivery, BaseException):
            self._fail(delivery)

    def _fail(self, error: BaseException) -> None:
        if not self._closed:
            _LOG.error("the engine has failed", exc_info=error)
            self.failure = f"the engine has failed: {describe_error(error)}"
            self.end_all(self.failure)

    def end_all(self, reason: str) -> None:
        """Ends every request with a 503, and refuses all later ones."""
        self._closed = self._closed or reason
        for generation in list(self.generations):
            generation.end(ApiError(503, reason))

    @property
    def load(self) -> int:
        """The number of unfinished choices, plus one for each request that is still arriving."""
        return self._arriving + sum(len(each.unfinished) for each in self.generations)

    def require_model(self, name: str | None) -> None:
        if name not in (None, self.config.model_name):
            message = f"this server has only the model {self.config.model_name}"
            raise ApiError(404, message, "model", "model_not_found")

    def _require_room(self, choices: int) -> None:
        if self._closed:
            raise ApiError(503, self._closed)
        if self.load + choices > self.config.max_queue:
            raise _queue_full(f"the queue of {self.config.max_queue} is full")

    @contextmanager
    def arrival(self) -> Iterator[Callable[[int], None]]:
        """Counts a request toward the limits while its body is received and prepared. It yields a
        function to call with the number of bytes received so far."""
        self._require_room(1)
        counted, limit = 0, _MAX_ARRIVING_BODIES * self.config.max_body_bytes

        def count(size: int) -> None:
            nonlocal counted
            if size > _LARGE_BODY_BYTES:
                self._arriving_bytes += size - counted
                counted = size
                if self._arriving_bytes > limit:
                    raise _queue_full(f"the bodies being received exceed {limit} bytes")

        self._arriving += 1
        try:
            yield count
        finally:
            self._arriving -= 1
            self._arriving_bytes -= counted

    async def prepare(
        self, kind: type[Body], data: bytes, api_key: str
    ) -> tuple[ReplyOptions, list[Job]]:
        """Parses and tokenises on other threads, a prompt at a time so that it can be cancelled."""
        threads = self._for_large_bodies if len(data) > _LARGE_BODY_BYTES else None
        in_thread = partial(self.loop.run_in_executor, threads)
        body: Body = await in_thread(parse, kind, data)
        self.require_model(body.model)
        if body.num_choices > (limit := min(self.config.max_choices, self.config.max_queue)):
            raise ApiError(400, f"n times the number of prompts must be at most {limit}", "n")
        self._require_room(body.num_choices - 1)
        jobs: list[Job] = []
        try:
            for index in range(body.num_choices // body.n):
                jobs += await in_thread(body.jobs, self.llm, index, api_key)
        except ValueError as error:
            name = str(error).split()[0]  # a message about a field starts with its name
            raise ApiError(400, str(error), name if name in kind.model_fields else None) from None
        return body.reply_options(), jobs

    def start(self, jobs: list[Job], n: int, arrival: float) -> "Generation":
        self._require_room(len(jobs))
        tokens, limit = sum(job.num_prompt_tokens for job in jobs), self.config.max_queue_tokens
        if tokens > limit:
            raise ApiError(400, f"n times the prompts' tokens must be at most {limit}", "n")
        if tokens + sum(each.n * each.prompt_tokens for each in self.generations) > limit:
            raise _queue_full(f"the queue of {limit} prompt tokens is full")
        return Generation(self, jobs, n, arrival)


def _queue_full(message: str) -> ApiError:
    return ApiError(429, message, code="queue_full")


class Generation:
    """The choices of one request: `n` for each of its prompts."""

    def __init__(self, service: Service, jobs: list[Job], n: int, arrival: float) -> None:
        self._service, self._arrival, self.n = service, arrival, n
        self._deltas: asyncio.Queue[Delta | ApiError | None] = asyncio.Queue()
        self._last_token_times: dict[int, float] = {}
        self.unfinished = set(range(len(jobs)))
        self.prompt_tokens = sum(job.num_prompt_tokens for job in jobs[::n])
        self.completion_tokens = self.cached_tokens = 0
        self._handle = service.submit(jobs, self._receive)
        service.generations.add(self)
        service.metrics.prompt_tokens.inc(self.prompt_tokens)

    async def __aiter__(self) -> AsyncIterator[Delta]:
        while delta := await self._deltas.get():
            if isinstance(delta, ApiError):
                raise delta
            yield delta

    def end(self, error: ApiError) -> None:
        """Cancels the unfinished choices, if there are any, and raises `error` in the reader."""
        self._service.generations.discard(self)
        if self.unfinished:
            reason = "error" if error.status >= 500 else "abandoned"
            self._service.metrics.finished.labels(reason).inc(len(self.unfinished))
            self.unfinished.clear()
            self._handle.cancel()
            self._deltas.put_nowait(error)

    def _receive(self, delivery: Delivery) -> None:
        if delivery is None:
            self._deltas.put_nowait(None)
        elif isinstance(delivery, BaseException):
            self._service.recover(delivery)
            self.end(ApiError(500, f"an engine step failed: {describe_error(delivery)}"))
        else:
            for delta in delivery:
                self._record(delta)

    def _record(self, delta: Delta) -> None:
        choice, output = delta.job_index, delta.output
        metrics, now = self._service.metrics, time.monotonic()
        if choice not in self.unfinished:
            return
        if output.error:
            status = 503 if output.error.startswith(OUT_OF_MEMORY) else 500
            _LOG.error("a request has failed: %s", output.error)
            return self.end(ApiError(status, output.error))
        if choice in self._last_token_times:
            metrics.next_token.observe(now - self._last_token_times[choice])
        else:
            metrics.first_token.observe(now - self._arrival)
            if choice % self.n == 0:  # the usage counts each prompt once
                self.cached_tokens += output.cached_tokens
        self._last_token_times[choice] = now
        self.completion_tokens += 1
        metrics.generated_tokens.inc()
        if output.finish_reason:
            self.unfinished.remove(choice)
            metrics.finished.labels(output.finish_reason).inc()
        self._deltas.put_nowait(delta)
