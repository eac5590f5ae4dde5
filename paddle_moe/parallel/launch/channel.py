"""A TCP connection with a heartbeat, for control messages. It never carries tensors."""

import math
import os
import pickle
import socket
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import repeat
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any

HEARTBEAT_SECONDS = 0.5
Message = tuple[Any, ...]


def start_thread(function: Callable[..., object], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True, name="paddle_moe")
    thread.start()
    return thread


class Channel:
    """Reads and writes in background threads, so that Ctrl-C cannot cut a message in two."""

    def __init__(self, peer: socket.socket) -> None:
        peer.settimeout(None)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = peer
        self.connection = Connection(os.dup(peer.fileno()))
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        _channels.add(self)

    def listen(
        self, receive: Callable[[Message], None], lost: Callable[[str], None], timeout: float
    ) -> None:
        """Starts the threads. Messages are unpickled, so the peer must be authenticated first."""
        self.timeout = timeout
        self._writer = start_thread(self._write)
        start_thread(self._read, receive, lost)

    def send(self, *message: Any) -> None:
        broadcast([self], *message)

    def finish_sending(self) -> None:
        self._outbox.put(None)
        self._writer.join()

    def close(self) -> None:
        self._outbox.put(None)
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _write(self) -> None:
        with suppress(OSError):  # the reading thread reports a lost connection
            while True:
                try:
                    data = self._outbox.get(timeout=HEARTBEAT_SECONDS)
                except Empty:
                    data = b""
                if data is None:
                    return
                self.connection.send_bytes(data)

    def _read(self, receive: Callable[[Message], None], lost: Callable[[str], None]) -> None:
        # Counting missed heartbeats, not seconds, lets a job resume after it was suspended whole.
        missed = 0
        try:
            while missed * HEARTBEAT_SECONDS < self.timeout:
                if self.timeout < math.inf and not self.connection.poll(HEARTBEAT_SECONDS):
                    missed += 1
                    continue
                missed = 0
                if data := self.connection.recv_bytes():
                    receive(pickle.loads(data))
        except (EOFError, OSError):
            lost("died")
        else:
            lost(f"gave no heartbeat for {self.timeout} s (PADDLE_MOE_RANK_TIMEOUT)")


def broadcast(channels: Iterable[Channel], *message: Any) -> None:
    """Sends to all channels or to none: Python runs no signal handler in a built-in's `map`."""
    outboxes = [channel._outbox for channel in channels]
    list(map(SimpleQueue.put, outboxes, repeat(pickle.dumps(message))))


def _close_after_fork() -> None:
    """Closes the child's copies of the sockets, which would hide its parent's death from peers."""
    for channel in _channels:
        channel._socket.close()
        channel.connection.close()


_channels: weakref.WeakSet[Channel] = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_after_fork)
