"""Shares one engine among callers, without a thread of its own.

Whoever waits for a result runs the steps, for everybody's requests. So threads, nested calls and
open streams all join one batch.
"""

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from paddle_moe.engine.engine import Engine
from paddle_moe.engine.jobs import Job, join_group
from paddle_moe.engine.ranked import RankedEngine
from paddle_moe.engine.requests import Status
from paddle_moe.parallel.launch.errors import describe_error

AnyEngine = Engine | RankedEngine

# How often a caller looks at its result while another one runs the steps.
_POLL_SECONDS = 0.005


class Driver:
    def __init__(self, engine: AnyEngine) -> None:
        self.engine: AnyEngine | None = engine
        self._lock = threading.Lock()
        self._jobs: dict[int, Job] = {}
        # Filled without the lock: the garbage collector can close a stream while it is held.
        self._arriving: deque[Job] = deque()
        self._leaving: deque[Job] = deque()
        # Why the requests that the engine holds cannot go on, or None while they can.
        self._broken: str | None = None
        _drivers.add(self)

    @contextmanager
    def running(self, jobs: Sequence[Job]) -> Iterator[None]:
        """Submits the jobs, and on the way out aborts those that have not finished."""
        try:
            join_group(jobs)
            self.submit(jobs)
            yield
        finally:
            self.cancel(jobs)
            if self._leaving and not self._lock.locked():
                self._work(step_unless=lambda: True)

    def submit(self, jobs: Sequence[Job]) -> None:
        self._arriving.extend(job for job in jobs if not job.finish_reason)

    def cancel(self, jobs: Sequence[Job]) -> None:
        """It takes effect at the next step."""
        self._leaving.extend(job for job in jobs if not job.finish_reason)

    @property
    def has_work(self) -> bool:
        return bool(self._jobs or self._arriving or self._leaving)

    def step(self) -> None:
        self._work(step_unless=lambda: False)

    def status(self) -> Status:
        with self._lock:
            if self.engine is None:
                raise RuntimeError("the LLM is closed")
            return self.engine.status()

    def wait(self, job: Job, or_until: Callable[[], bool] = lambda: False) -> None:
        def ready() -> bool:
            return job.finish_reason is not None or or_until()

        while not ready():
            if self.engine is None:
                raise RuntimeError("the LLM is closed")
            if self._lock.locked():
                time.sleep(_POLL_SECONDS)
            else:
                self._work(step_unless=ready)

    def close(self) -> None:
        engine, self.engine = self.engine, None
        if isinstance(engine, RankedEngine):
            engine.close()

    def _work(self, step_unless: Callable[[], bool]) -> None:
        # Not acquire(timeout): Ctrl-C between that and a `try` would leave the lock held for good.
        with self._lock:
            if engine := self.engine:
                try:
                    self._advance(engine, step=not step_unless())
                except Exception as error:
                    self._broken = (
                        f"a step that this request shared failed: {describe_error(error)}"
                    )
                    raise

    def _advance(self, engine: AnyEngine, step: bool) -> None:
        # Ctrl-C can land between any two lines below, so nothing that they left behind is trusted.
        if self._broken:
            engine.reset()
            for job in self._jobs.values():
                if not job.finish_reason:
                    job.fail(self._broken)
            self._jobs.clear()
        self._broken = "a step that this request shared was interrupted"
        leaving = len(self._leaving)  # counted first: each of these has arrived by now
        while self._arriving:
            job = self._arriving[0]
            if not job.finish_reason:
                self._jobs[job.request.id] = job
                engine.add(job.request)
            self._arriving.popleft()
        for _ in range(leaving):
            self._drop(engine, self._leaving.popleft())
        for output in engine.step() if step else ():
            # A stop string can end a job before the last of a step's tokens for it.
            if receiver := self._jobs.get(output.request_id):
                receiver.receive(output)
                if receiver.finish_reason:
                    self._drop(engine, receiver)
        self._broken = None

    def _drop(self, engine: AnyEngine, job: Job) -> None:
        engine.abort(job.request.id)
        self._jobs.pop(job.request.id, None)


def _unlock_after_fork() -> None:
    """The thread that held a lock is not in the child, where its step counts as interrupted."""
    for driver in _drivers:
        driver._lock = threading.Lock()


_drivers: weakref.WeakSet[Driver] = weakref.WeakSet()
os.register_at_fork(after_in_child=_unlock_after_fork)
