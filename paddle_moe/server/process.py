"""Runs the server: connection time-outs, signals and shutdown."""

import asyncio
import gc
import os
import signal
import socket
import sys
import threading
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from paddle_moe.engine.llm import LLM
from paddle_moe.server.app import build_app
from paddle_moe.server.config import HEADER_SECONDS, ServerConfig
from paddle_moe.server.service import Service

# After the shutdown deadline, the time allowed to flush responses, and then before a forced exit.
_FLUSH_SECONDS, _FORCED_EXIT_SECONDS = 1, 10
# The engine gives up the GIL for each op, and by default waits 5 ms each time to get it back from a
# thread that is parsing a large body.
_SWITCH_SECONDS = 0.0002


class _Connection(H11Protocol):
    """Adds a time-out for a request's header, which uvicorn would wait for indefinitely."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_header()

    def on_response_complete(self) -> None:
        self._header_timer.cancel()
        self._await_header()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._header_timer.cancel()
        super().connection_lost(exc)

    def _await_header(self) -> None:
        self._header_timer = self.loop.call_later(HEADER_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()


class _Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        options: dict[str, Any] = {"access_log": False, "log_level": "warning", "lifespan": "off"}
        super().__init__(uvicorn.Config(build_app(service), http=_Connection, **options))
        self._service = service

    def handle_exit(self, sig: int, frame: Any) -> None:
        if sig == signal.SIGINT:
            if self.should_exit:
                os._exit(128 + sig)  # the ranks exit when their parent does
            print("Finishing the running requests; Ctrl-C again drops them.", file=sys.stderr)
        super().handle_exit(sig, frame)

    async def on_tick(self, counter: int) -> bool:
        self._service.check_ranks()
        return await super().on_tick(counter) or self._service.failure is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        service = self._service
        seconds = 0 if service.failure else service.config.shutdown_seconds
        service.loop.call_later(seconds, service.end_all, "the server is shutting down")
        self.config.timeout_graceful_shutdown = seconds + _FLUSH_SECONDS
        forced_exit = threading.Timer(seconds + _FORCED_EXIT_SECONDS, os._exit, [1])
        forced_exit.daemon = True
        forced_exit.start()
        await super().shutdown(sockets)


async def _serve(llm: LLM, config: ServerConfig, listener: socket.socket) -> None:
    service = Service(llm, config)
    try:
        server = _Server(service)
        gc.freeze()  # otherwise each full collection walks Paddle's objects and stalls streams
        host, port = listener.getsockname()[:2]
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        print(f"Serving {config.model_name} at {address}", file=sys.stderr, flush=True)
        await server.serve([listener])
    finally:
        service.end_all("the server is shutting down")
        llm.close()  # before the event loop closes, because the engine's thread calls it
    if service.failure:
        raise RuntimeError(service.failure)


def serve(llm: LLM, config: ServerConfig, listener: socket.socket) -> None:
    """Returns after SIGTERM, once the running requests have ended. Raises if the engine fails."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    # uvicorn raises the signal again when it has shut down.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    asyncio.run(_serve(llm, config, listener))
