"""The thread that runs the engine's steps for all requests."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue

from paddle_moe.engine.driver import Driver
from paddle_moe.engine.jobs import Job
from paddle_moe.engine.requests import Request, SamplingParams, Status
from paddle_moe.parallel.launch.errors import describe_error

# How often an idle engine is asked whether its ranks are alive.
_IDLE_SECONDS = 0.5
# `LLM` numbers its own requests from 0.
_PROBE_ID = -1
LOG = logging.getLogger("uvicorn.error")


class EngineThread:
    def __init__(self, driver: Driver, on_failure: Callable[[str], None]) -> None:
        """`on_failure` is called once, from that thread, after which nothing more runs."""
        self.driver, self._on_failure = driver, on_failure
        self._questions: SimpleQueue[Future[Status | None]] = SimpleQueue()
        self._wake, self._stopping, self._failed = threading.Event(), False, False
        self._thread = threading.Thread(target=self._run, name="paddle_moe engine", daemon=True)
        self._thread.start()

    def submit(self, jobs: Sequence[Job]) -> None:
        self.driver.submit(jobs)
        self._wake.set()

    def cancel(self, jobs: Sequence[Job]) -> None:
        self.driver.cancel(jobs)
        self._wake.set()

    def status(self) -> Future[Status | None]:
        """It is answered between two steps, and with None if the engine has failed."""
        self._questions.put(question := Future[Status | None]())
        self._wake.set()
        return question

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stopping:
            self._wake.clear()
            if self.driver.has_work:
                self._unless_failed(self._step)
            self._unless_failed(self._check_ranks)
            while not self._questions.empty():
                if (question := self._questions.get()).set_running_or_notify_cancel():
                    question.set_result(self._unless_failed(self.driver.status))
            if self._failed or not self.driver.has_work:
                self._wake.wait(_IDLE_SECONDS)

    def _step(self) -> None:
        """After an error, the driver fails the requests that it held and starts afresh. If a
        request for one token then raises too, the engine is beyond use."""
        try:
            self.driver.step()
        except Exception:
            self._check_ranks()
            LOG.exception("a step has failed")
            probe = Job(Request(_PROBE_ID, [0], SamplingParams(1)))
            with self.driver.running([probe]):
                self.driver.wait(probe)

    def _check_ranks(self) -> None:
        if self.driver.engine and (failure := self.driver.engine.failure):
            raise failure

    def _unless_failed(self, work: Callable[[], Status | None]) -> Status | None:
        try:
            return None if self._failed else work()
        except Exception as error:
            self._failed = True
            LOG.exception("the engine has failed")
            self._on_failure(f"the engine has failed: {describe_error(error)}")
            return None
