"""The server that every worker connects to. It runs on rank 0, or in the spawning process."""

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
from paddle_moe.parallel.network import LOOPBACK


class Coordinator:
    """Sends calls to the workers, serves `all_gather_object`, and broadcasts the first failure."""

    def __init__(self, size: int, host: str = LOOPBACK, startup_seconds: float = 0) -> None:
        """Until the first call has returned, a rank may go `startup_seconds` with no heartbeat."""
        self._startup_seconds = startup_seconds
        self.size, self.key = size, secrets.token_bytes(32)
        self.failure: RankError | None = None
        self.on_failure: Callable[[], None] = lambda: None
        self.all_joined = threading.Event()
        self._timeout, self._pid = timeout_seconds(), os.getpid()
        self._listener = socket.create_server((host, 0), backlog=size)
        self.port: int = self._listener.getsockname()[1]
        self._lock = threading.RLock()
        self._channels: dict[int, Channel] = {}
        self._gathered: dict[int, Any] = {}
        self._departed: set[int] = set()
        self._call_id = 0
        self._results: dict[int, dict[int, bytes]] = {}
        self._finished: SimpleQueue[tuple[int, dict[int, bytes]]] = SimpleQueue()
        start_thread(self._accept)

    def call(
        self, function: Callable[..., Any], *arguments: Any, timeout: float | None = None
    ) -> list[Any]:
        """Runs `function` on every rank, and returns the results. It is not thread-safe.

        If the caller is interrupted, the ranks finish the call and their results are dropped.
        """
        if os.getpid() != self._pid:
            raise RuntimeError("ranks belong to the process that started them, not to its forks")
        self._call_id += 1
        call_id, deadline = self._call_id, timeout and time.monotonic() + timeout
        self._broadcast("call", call_id, pickle.dumps((function, arguments)))
        while not self.failure:
            try:
                remaining = deadline and max(deadline - time.monotonic(), 0)
                finished, results = self._finished.get(timeout=remaining)
            except Empty:
                late = sorted(set(self._channels) - set(self._results.get(call_id, ())))
                self.fail(f"ranks {late} did not finish within {timeout} s")
                break
            if finished == call_id:
                for channel in self._channels.values():
                    channel.timeout = self._timeout
                return [pickle.loads(results[rank]) for rank in range(self.size)]
        assert self.failure
        raise self.failure.with_traceback(None)

    def post(self, function: Callable[[], Any]) -> None:
        """Runs `function` on every rank, without waiting for it."""
        self._broadcast("call", None, pickle.dumps((function, ())))

    def fail(self, summary: str, trace: str = "") -> None:
        with self._lock:
            if self.failure:
                return
            self.failure = rank_error(summary, trace)
            self._broadcast("failed", summary, trace)
        self.on_failure()
        self._finished.put((0, {}))

    def stop_workers(self) -> None:
        """Makes `Worker.serve` return on every rank."""
        self._broadcast("stop")

    def finish_sending(self) -> None:
        for channel in self._channels.values():
            channel.finish_sending()

    def close(self) -> None:
        self.failure = self.failure or RankError("the ranks have been stopped")
        self._finished.put((0, {}))
        self._stop_listening()
        for channel in list(self._channels.values()):
            channel.close()

    def _broadcast(self, *message: Any) -> None:
        broadcast(self._channels.values(), *message)

    def _stop_listening(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes `accept`
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                start_thread(self._authenticate, Channel(self._listener.accept()[0]))

    def _authenticate(self, channel: Channel) -> None:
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
        timeout = max(self._timeout, self._startup_seconds)
        for rank, channel in self._channels.items():
            channel.listen(partial(self._receive, rank), partial(self._on_lost, rank), timeout)
        self.all_joined.set()

    def _on_lost(self, rank: int, reason: str) -> None:
        if rank not in self._departed:
            self.fail(f"rank {rank} {reason}")

    def _receive(self, rank: int, message: Message) -> None:
        with self._lock:
            match message:
                case "result", call_id, result:
                    self._results.setdefault(call_id, {})[rank] = result
                    if len(self._results[call_id]) == self.size:
                        self._finished.put((call_id, self._results.pop(call_id)))
                case "all_gather", value:
                    self._gathered[rank] = value
                    if len(self._gathered) == self.size:
                        values = [self._gathered.pop(each) for each in range(self.size)]
                        self._broadcast("gathered", values)
                case "left", counts:
                    self._departed.add(rank)
                    self._broadcast("left", rank, counts)
                case "failed", summary, trace:
                    self.fail(summary, trace)
            if self._gathered and self._departed:
                self.fail(f"rank {min(self._departed)} ended while the others were waiting for it")
