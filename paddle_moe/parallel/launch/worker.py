"""A rank's connection to the coordinator. It runs calls, and ends the process if any rank fails."""

import math
import os
import pickle
import socket
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import answer_challenge, deliver_challenge
from queue import SimpleQueue
from typing import Any, NoReturn

from paddle_moe.parallel.launch.channel import Channel, Message, start_thread
from paddle_moe.parallel.launch.errors import RankError, describe_error, rank_error, timeout_seconds
from paddle_moe.parallel.launch.machine import unlink_shared_memory

# The time that the user's program gets to report a failure, and an exited rank's data to arrive.
GRACE_SECONDS = 5
# A transport can notice a dead rank this long before the coordinator says which rank it was.
_DIAGNOSIS_SECONDS = 2
_CONNECT_SECONDS = 5


def _connect(hosts: Sequence[str], port: int, key: bytes) -> Channel:
    for host in hosts:
        with suppress(AuthenticationError, EOFError, OSError):
            channel = Channel(socket.create_connection((host, port), _CONNECT_SECONDS))
            answer_challenge(channel.connection, key)
            deliver_challenge(channel.connection, key)
            return channel
    raise RankError(f"this rank cannot reach port {port} of {', '.join(hosts)}")


class Worker:
    """Implements `transport.Supervisor`."""

    def __init__(
        self, rank: int, size: int, hosts: Sequence[str], port: int, key: bytes, *, spawned: bool
    ) -> None:
        """A `spawned` rank runs none of the user's program, which is in the parent process."""
        self.rank, self.size, self._spawned = rank, size, spawned
        self.failure: RankError | None = None
        # The ranks of the running collective. A new tuple for each call tells two calls apart.
        self._collective: tuple[range] | None = None
        self.collective_counts: Counter[range] = Counter()
        # The collective_counts of each rank that has left.
        self._departed: dict[int, Counter[range]] = {}
        self._one_left, self._all_left = threading.Event(), threading.Event()
        self._failed = threading.Event()
        self._calls: SimpleQueue[Message | None] = SimpleQueue()
        self._gathered: SimpleQueue[list[Any]] = SimpleQueue()
        self._channel = _connect(hosts, port, key)
        self._channel.connection.send(rank)
        # The user may suspend or debug the parent process for as long as they like.
        timeout = math.inf if spawned else timeout_seconds()
        self._channel.listen(self._receive, self._on_lost, timeout)
        # Ranks leave while Python exits, and by then Python 3.12.1 cannot start a thread.
        start_thread(self._watch_for_departed)

    def raise_if_failed(self, wait: float = 0) -> None:
        if self._failed.wait(wait):
            assert self.failure
            raise self.failure.with_traceback(None)

    def all_gather_object(self, value: Any) -> list[Any]:
        """Returns every rank's value. It waits for slow ranks without spinning or timing out."""
        self.raise_if_failed()
        self._channel.send("all_gather", value)
        values = self._gathered.get()
        self.raise_if_failed()
        return values

    def run_collective(self, ranks: range, call: Callable[..., object], *arguments: Any) -> None:
        self._collective = (ranks,)
        try:
            call(*arguments)
        except Exception as error:
            # gloo times out after 30 s, which may be before a missing heartbeat is reported.
            timed_out = "TIMEOUT" in str(error)
            self.raise_if_failed(timeout_seconds() if timed_out else _DIAGNOSIS_SECONDS)
            raise
        finally:
            self._collective = None

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """Reports an exception in the block to the coordinator, which then ends all ranks."""
        try:
            yield
        except BaseException as error:
            self._report(error)
            self.raise_if_failed(GRACE_SECONDS)
            raise

    def serve(self) -> None:
        """Runs the coordinator's calls until it stops the workers."""
        with self.reporting_errors():
            while call := self._calls.get():
                call_id, pickled = call
                function, arguments = pickle.loads(pickled)
                result = function(*arguments)
                if call_id is not None:
                    self._channel.send("result", call_id, pickle.dumps(result))
            self.raise_if_failed()

    def leave(self, error: BaseException | None) -> None:
        """Returns once every rank has left. After a failure, it ends the process instead."""
        if error:
            self._report(error)
        else:
            self._channel.send("left", self.collective_counts)
        self._all_left.wait()
        if self.failure:
            self._exit()

    def _report(self, error: BaseException) -> None:
        summary = f"rank {self.rank} failed: {describe_error(error)}"
        self._channel.send("failed", summary, "".join(traceback.format_exception(error)))

    def _receive(self, message: Message) -> None:
        match message:
            case "call", call_id, pickled:
                self._calls.put((call_id, pickled))
            case "gathered", values:
                self._gathered.put(values)
            case ("stop",):
                self._calls.put(None)
            case "left", rank, counts:
                self._departed[rank] = counts
                self._one_left.set()
                if len(self._departed) == self.size:
                    self._all_left.set()
            case "failed", summary, trace:
                self._fail(rank_error(summary, trace))

    def _on_lost(self, reason: str) -> None:
        if not self._all_left.is_set():
            self._fail(RankError(f"rank 0 {reason}"))

    def _watch_for_departed(self) -> None:
        """Reports a collective that waits for a rank which exited cleanly, as no transport does."""
        self._one_left.wait()
        earlier = None
        while not self._all_left.wait(GRACE_SECONDS):
            now, own_counts = self._collective, self.collective_counts.copy()
            waits_in = now[0] if now and now is earlier else ()
            # On a card the wait is inside a kernel, where only the counts show it.
            absent = [
                rank
                for rank, counts in self._departed.copy().items()
                if rank in waits_in or any(rank in group for group in own_counts - counts)
            ]
            if absent:
                summary = f"rank {min(absent)} ended while rank {self.rank} was waiting for it"
                self._channel.send("failed", summary, "")
            earlier = now

    def _fail(self, failure: RankError) -> None:
        if self._spawned:
            self._exit()
        if self.failure:
            return
        self.failure = failure
        # This is printed at once, as the launcher kills every rank when the first one exits.
        print(f"paddle_moe: {failure}", file=sys.stderr, flush=True)
        self._failed.set()
        self._all_left.set()
        self._calls.put(None)
        self._gathered.put([])
        time.sleep(GRACE_SECONDS)  # a program that has not exited by then may be stuck for ever
        self._exit()

    def _exit(self) -> NoReturn:
        """Exits without Python's or MPI's finalisation, which can wait for the other ranks."""
        unlink_shared_memory(os.getpid())
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(1)
