"""The one process that every rank is connected to: rank 0, or the one that started the ranks."""

import os
import pickle
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing import AuthenticationError
from multiprocessing.connection import answer_challenge, deliver_challenge
from queue import Empty, SimpleQueue
from typing import Any

from paddle_moe.parallel.launch.channel import Channel, Message, broadcast, start_thread
from paddle_moe.parallel.launch.errors import RankError, rank_error, timeout_seconds
from paddle_moe.parallel.launch.processes import LOOPBACK


class Coordinator:
    """Relays what the ranks share, has them call functions, and tells all of the first failure."""

    def __init__(self, size: int, host: str = LOOPBACK, starting_seconds: float = 0) -> None:
        """Until the first call has ended, a rank may be silent for `starting_seconds`."""
        self._starting_seconds = starting_seconds
        self.size, self.key = size, secrets.token_bytes(32)
        self.failure: RankError | None = None
        self.on_failure: Callable[[], None] = lambda: None
        self.all_joined = threading.Event()
        self._timeout, self._process = timeout_seconds(), os.getpid()
        self._listener = socket.create_server((host, 0), backlog=size)
        self.port: int = self._listener.getsockname()[1]
        self._lock = threading.RLock()
        self._channels: dict[int, Channel] = {}
        self._shared: dict[int, Any] = {}
        self._departed: set[int] = set()
        self._serial = 0
        self._results: dict[int, dict[int, bytes]] = {}
        self._finished: SimpleQueue[tuple[int, dict[int, bytes]]] = SimpleQueue()
        start_thread(self._accept)

    def call(
        self, function: Callable[..., Any], *arguments: Any, timeout: float | None = None
    ) -> list[Any]:
        """Every rank's result. One thread at a time; an interrupted call goes on unwatched."""
        if os.getpid() != self._process:
            raise RuntimeError("ranks belong to the process that started them, not to its forks")
        self._serial += 1
        serial, deadline = self._serial, timeout and time.monotonic() + timeout
        broadcast(self._channels.values(), "call", serial, pickle.dumps((function, arguments)))
        while not self.failure:
            try:
                finished, results = self._finished.get(
                    timeout=deadline and max(deadline - time.monotonic(), 0)
                )
            except Empty:
                late = sorted(set(self._channels) - set(self._results.get(serial, ())))
                self.fail(f"ranks {late} did not finish within {timeout} s")
                break
            if finished == serial:
                for channel in self._channels.values():
                    channel.timeout = self._timeout
                return [pickle.loads(results[rank]) for rank in range(self.size)]
        assert self.failure
        raise self.failure.with_traceback(None)

    def post(self, function: Callable[[], Any]) -> None:
        """A call that nobody waits for."""
        broadcast(self._channels.values(), "call", None, pickle.dumps((function, ())))

    def fail(self, summary: str, trace: str = "") -> None:
        with self._lock:
            if self.failure:
                return
            self.failure = rank_error(summary, trace)
            broadcast(self._channels.values(), "failed", summary, trace)
        self.on_failure()
        self._finished.put((0, {}))

    def dismiss(self) -> None:
        """Has the ranks that wait for calls return."""
        broadcast(self._channels.values(), "dismissed")

    def finish_sending(self) -> None:
        for channel in self._channels.values():
            channel.finish_sending()

    def close(self) -> None:
        self.failure = self.failure or RankError("the ranks have been stopped")
        self._finished.put((0, {}))
        self._stop_listening()
        for channel in list(self._channels.values()):
            channel.close()

    def _stop_listening(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes `accept`
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                start_thread(self._admit, Channel(self._listener.accept()[0]))

    def _admit(self, channel: Channel) -> None:
        try:
            deliver_challenge(channel.connection, self.key)
            answer_challenge(channel.connection, self.key)
            rank = channel.connection.recv()
        except (AuthenticationError, EOFError, OSError):
            channel.close()
            return
        with self._lock:
            self._channels[rank] = channel
            if len(self._channels) < self.size:
                return
        self._stop_listening()
        timeout = max(self._timeout, self._starting_seconds)
        for rank, channel in self._channels.items():
            channel.listen(partial(self._receive, rank), partial(self._lose, rank), timeout)
        self.all_joined.set()

    def _lose(self, rank: int, reason: str) -> None:
        if rank not in self._departed:
            self.fail(f"rank {rank} {reason}")

    def _receive(self, rank: int, message: Message) -> None:
        with self._lock:
            match message:
                case "result", serial, result:
                    self._results.setdefault(serial, {})[rank] = result
                    if len(self._results[serial]) == self.size:
                        self._finished.put((serial, self._results.pop(serial)))
                case "share", value:
                    self._shared[rank] = value
                    if len(self._shared) == self.size:
                        values = [self._shared.pop(each) for each in range(self.size)]
                        broadcast(self._channels.values(), "shared", values)
                case ("left",):
                    self._departed.add(rank)
                    broadcast(self._channels.values(), "left", rank)
                case "failed", summary, trace:
                    self.fail(summary, trace)
            if self._shared and self._departed:
                self.fail(f"rank {min(self._departed)} ended while the others were waiting for it")
