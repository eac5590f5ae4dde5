"""The one owner of an engine: callers submit jobs, and a thread of its own runs the steps."""

import atexit
import ctypes
import math
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from queue import SimpleQueue

from paddle_moe.engine.distributed import DistributedEngine
from paddle_moe.engine.engine import Engine
from paddle_moe.engine.jobs import Delta, Job
from paddle_moe.engine.requests import Status
from paddle_moe.ops.native import paddle

# One step's deltas, the exception that ended all of a handle's jobs, or None when all have ended.
Delivery = list[Delta] | BaseException | None
Listener = Callable[[Delivery], object]
_CLOSED = "the LLM is closed"
_JOIN_SECONDS = 5  # a kernel that hangs must not keep the process from exiting


class Handle:
    """The jobs of one `submit`, which the scheduler treats as one group."""

    def __init__(self, client: "EngineClient", streaming: bool, listener: Listener | None) -> None:
        self._client, self._streaming = client, streaming
        # A listener belongs to a server, whose next request should not wait either.
        self._can_wait = not (streaming or listener)
        self._deliveries: SimpleQueue[Delivery] = SimpleQueue()
        self._deliver = listener or self._deliveries.put
        # Only the engine's thread uses these. The credit is the number of deliveries still wanted.
        self._unfinished: set[int] = set()
        self._credit: float = math.inf if listener else client._read_ahead

    def __iter__(self) -> Iterator[Delta]:
        """Blocks for each delta. Leaving the loop early, as on Ctrl-C, cancels the jobs."""
        try:
            while True:
                self._client._commands.put(self._add_credit)
                if (delivery := self._deliveries.get()) is None:
                    return
                if isinstance(delivery, BaseException):
                    raise delivery
                yield from delivery
        finally:
            self.cancel()
            delivery = None  # an exception would keep this frame, and so the engine, in a cycle

    def cancel(self) -> None:
        """Aborts the unfinished jobs before the next step. It never blocks."""
        # It uses no global, as a stream may be collected after the interpreter has cleared them.
        self._client._commands.put(lambda: self._client._end(self))

    def _add_credit(self) -> None:
        self._credit += 1


class EngineClient:
    """Callers only put commands in a queue, which the engine's thread runs in order between steps.

    They share no lock, so Ctrl-C or a garbage-collected stream cannot cause a deadlock. The thread
    steps only while some handle has credit, so an unread stream pauses.
    """

    def __init__(self, engine: Engine | DistributedEngine, *, lockstep: bool = False) -> None:
        """The engine normally runs one delivery ahead of a reader. With `lockstep` it steps only
        while a reader is blocked, so that the steps depend on the calls alone, not on timing."""
        self.engine, self._read_ahead = engine, 0 if lockstep else 1
        self._closed_error: type[BaseException] | None = None
        self._handles: set[Handle] = set()
        self._jobs: dict[int, tuple[Handle, int, Job]] = {}
        self._start_thread()
        _open_clients.add(self)
        # The latest hook runs first, and this one must run before the ranks are stopped.
        atexit.unregister(_close_at_exit)
        atexit.register(_close_at_exit)

    def submit(
        self, jobs: Sequence[Job], *, streaming: bool = False, listener: Listener | None = None
    ) -> Handle:
        """The handle gives each job's last delta, or with `streaming` every delta. A `listener`
        takes the deliveries instead. It is called on the engine's thread, and must not block."""
        handle = Handle(self, streaming, listener)
        try:
            self._send(partial(self._admit, handle, jobs))
        except BaseException:  # after Ctrl-C nobody would have the handle to cancel
            handle.cancel()
            raise
        return handle

    def status(self) -> Status:
        """Blocks until the current step has ended and all earlier commands have run."""
        replies: SimpleQueue[Status | BaseException] = SimpleQueue()

        def answer() -> None:
            try:
                replies.put(self.engine.status())
            except BaseException as error:
                replies.put(error)

        self._send(answer)
        if isinstance(reply := replies.get(), BaseException):
            raise reply
        return reply

    def close(self, error: type[BaseException] = RuntimeError) -> None:
        """Ends the thread and frees the engine. Waiting and later callers get `error`."""
        if self not in _open_clients:
            return
        _open_clients.discard(self)
        engine, self._closed_error = self.engine, error
        self._commands.put(lambda: None)
        # The garbage collector can close a dropped `LLM` on the engine's own thread.
        is_other_thread = threading.current_thread() is not self._thread
        if is_other_thread and self._is_stepping:
            # A prefill on CPU can take many seconds, so it is interrupted after the current op.
            thread_id = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(SystemExit))
        if isinstance(engine, DistributedEngine):
            engine.close()
        if is_other_thread:
            self._thread.join(_JOIN_SECONDS)

    def _send(self, command: Callable[[], None]) -> None:
        # Checked afterwards, because the thread answers every command queued before it is closed.
        self._commands.put(command)
        if self._closed_error:
            raise self._closed_error(_CLOSED)

    def _start_thread(self) -> None:
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._is_stepping = False
        self._thread = threading.Thread(target=self._run, name="paddle_moe engine", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        paddle.in_dynamic_mode()  # pins this thread to eager mode, despite a later enable_static
        while not (self._closed_error and self._commands.empty()):
            try:
                # Only the commands queued so far run first, so that they cannot starve the steps.
                for _ in range(max(self._commands.qsize(), not self._has_work())):
                    self._commands.get()()
                if self._has_work():
                    self._step()
            except BaseException as error:
                self._fail_all(error)
        self._fail_all(RuntimeError(_CLOSED))
        del self.engine

    def _has_work(self) -> bool:
        return not self._closed_error and any(handle._credit > 0 for handle in self._handles)

    def _admit(self, handle: Handle, jobs: Sequence[Job]) -> None:
        self._handles.add(handle)
        followers = {follower for job in jobs for follower in job.followers}
        for index, job in enumerate(jobs):
            if not job.finish_reason:
                job.request = job.request._replace(group=jobs[0].request.id)
                handle._unfinished.add(job.request.id)
                self._jobs[job.request.id] = handle, index, job
                if job not in followers:
                    self.engine.add(job.request)
        if not handle._unfinished:
            self._end(handle)

    def _step(self) -> None:
        self._is_stepping = True
        if isinstance(self.engine, DistributedEngine):
            outputs = self.engine.step(may_burst=all(each._can_wait for each in self._handles))
        else:
            outputs = self.engine.step()
        self._is_stepping = False
        deliveries: defaultdict[Handle, list[Delta]] = defaultdict(list)
        for output in outputs:
            # A stop string can end a job before the last of the step's tokens for it.
            if output.request_id in self._jobs:
                handle, index, job = self._jobs[output.request_id]
                delta = job.receive(index, output)
                while job.followers:
                    self.engine.add(job.followers.pop(0).request)
                if job.finish_reason:
                    self._abort(output.request_id)
                if job.finish_reason or handle._streaming:
                    deliveries[handle].append(delta)
        for handle, deltas in deliveries.items():
            handle._credit -= 1
            handle._deliver(deltas)
            if not handle._unfinished:
                self._end(handle)

    def _abort(self, request_id: int) -> None:
        self.engine.abort(request_id)
        self._jobs.pop(request_id)[0]._unfinished.remove(request_id)

    def _end(self, handle: Handle) -> None:
        """Aborts whatever jobs the handle has left, and makes its last delivery."""
        if handle in self._handles:
            for request_id in sorted(handle._unfinished):
                self._abort(request_id)
            handle._deliver(None)
            self._handles.remove(handle)

    def _fail_all(self, error: BaseException) -> None:
        """An exception can leave the engine in any state, so it starts afresh."""
        self._is_stepping = False
        for handle in self._handles:
            handle._deliver(self._closed_error(_CLOSED) if self._closed_error else error)
        self._handles, self._jobs = set(), {}
        self.engine.reset()


def _restart_after_fork() -> None:
    for client in _open_clients:
        if client._handles:
            client._fail_all(RuntimeError("the request was started before this process forked"))
        client._start_thread()


def _close_at_exit() -> None:
    """Stops the engines before Paddle unloads. SystemExit ends waiting daemon threads silently."""
    for client in list(_open_clients):
        client.close(SystemExit)


_open_clients: set[EngineClient] = set()
os.register_at_fork(after_in_child=_restart_after_fork)
