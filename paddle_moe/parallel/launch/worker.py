"""A rank's end of its connection to the coordinator. It ends the process if any rank fails."""

import math
import os
import pickle
import socket
import sys
import threading
import time
import traceback
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import answer_challenge, deliver_challenge
from queue import SimpleQueue
from typing import Any, NoReturn

from paddle_moe.parallel.launch.channel import Channel, Message, start_thread
from paddle_moe.parallel.launch.errors import RankError, describe_error, rank_error, timeout_seconds
from paddle_moe.parallel.launch.processes import unlink_shared_memory

# For a launched program to report a failure itself, and for a departed rank's last data to arrive.
GRACE_SECONDS = 5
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
    def __init__(
        self, rank: int, size: int, hosts: Sequence[str], port: int, key: bytes, *, launched: bool
    ) -> None:
        """`launched` says that a launcher started this rank, so that it runs the user's program."""
        self.rank, self.size, self._launched = rank, size, launched
        self.failure: RankError | None = None
        self.collective: tuple[Collection[int]] | None = None
        """The ranks of the collective that is under way, in a tuple that is new for each."""
        self._departed: set[int] = set()
        self._all_left, self._failed = threading.Event(), threading.Event()
        self._calls: SimpleQueue[Message | None] = SimpleQueue()
        self._shared: SimpleQueue[list[Any]] = SimpleQueue()
        self._channel = _connect(hosts, port, key)
        self._channel.connection.send(rank)
        # The user may suspend or debug their own process for as long as they like.
        self._channel.listen(self._receive, self._lose, timeout_seconds() if launched else math.inf)

    def check(self, wait: float = 0) -> None:
        """Raises if a rank has failed, or does within `wait` seconds."""
        if self._failed.wait(wait):
            assert self.failure
            raise self.failure.with_traceback(None)

    def all_gather_object(self, value: Any) -> list[Any]:
        """Every rank's value. It sleeps for as long as the slowest takes."""
        self.check()
        self._channel.send("share", value)
        values = self._shared.get()
        self.check()
        return values

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """An exception in here ends all ranks."""
        try:
            yield
        except BaseException as error:
            self._report(error)
            self.check(GRACE_SECONDS)
            raise

    def serve(self) -> None:
        """Runs the coordinator's calls until it dismisses the ranks."""
        with self.reporting():
            while call := self._calls.get():
                serial, pickled = call
                function, arguments = pickle.loads(pickled)
                result = function(*arguments)
                if serial is not None:
                    self._channel.send("result", serial, pickle.dumps(result))
            self.check()

    def leave(self, error: BaseException | None) -> None:
        """Returns once every rank has left. After a failure, it ends the process instead."""
        if error:
            self._report(error)
        else:
            self._channel.send("left")
        self._all_left.wait()
        if self.failure:
            self._exit()

    def _report(self, error: BaseException) -> None:
        summary = f"rank {self.rank} failed: {describe_error(error)}"
        self._channel.send("failed", summary, "".join(traceback.format_exception(error)))

    def _receive(self, message: Message) -> None:
        match message:
            case "call", serial, pickled:
                self._calls.put((serial, pickled))
            case "shared", values:
                self._shared.put(values)
            case ("dismissed",):
                self._calls.put(None)
            case "left", rank:
                self._departed.add(rank)
                if len(self._departed) == 1:
                    start_thread(self._watch_for_departed)
                if len(self._departed) == self.size:
                    self._all_left.set()
            case "failed", summary, trace:
                self._fail(rank_error(summary, trace))

    def _lose(self, reason: str) -> None:
        if not self._all_left.is_set():
            self._fail(RankError(f"rank 0 {reason}"))

    def _watch_for_departed(self) -> None:
        """No transport notices that a rank which ended well will never join a collective."""
        earlier = None
        while not self._all_left.wait(GRACE_SECONDS):
            now = self.collective
            if now and now is earlier and (absent := self._departed.intersection(now[0])):
                summary = f"rank {min(absent)} ended while rank {self.rank} was waiting for it"
                self._channel.send("failed", summary, "")
            earlier = now

    def _fail(self, failure: RankError) -> None:
        if not self._launched:
            self._exit()
        if self.failure:
            return
        self.failure = failure
        # Said at once: the launcher kills every rank as soon as the first has exited.
        print(f"paddle_moe: {failure}", file=sys.stderr, flush=True)
        self._failed.set()
        self._all_left.set()
        self._calls.put(None)
        self._shared.put([])
        time.sleep(GRACE_SECONDS)  # after that, the program may be inside a collective for good
        self._exit()

    def _exit(self) -> NoReturn:
        """Without Python's or MPI's own ending, either of which can wait for the other ranks."""
        unlink_shared_memory(os.getpid())
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(1)
