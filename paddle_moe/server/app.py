"""The routes, who may call them, and running the server."""

import asyncio
import json
import os
import secrets
import signal
import socket
import sys
import time
from typing import Any

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from paddle_moe.engine.llm import LLM
from paddle_moe.server.bodies import Body, ChatBody, CompletionBody, parse
from paddle_moe.server.errors import ApiError
from paddle_moe.server.replies import Reply, token_speller
from paddle_moe.server.service import Generation, Service
from paddle_moe.server.settings import STALL_SECONDS, Settings

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
# nginx's status for a client that has left. Nobody receives it.
_GONE = 499


def _json(value: Any, status: int = 200) -> Response:
    """In ASCII, as an error may quote a lone surrogate."""
    return Response(json.dumps(value), status, _HEADERS.get(status), "application/json")


async def _read(request: Request, limit: int) -> bytes:
    data, declared = bytearray(), int(request.headers.get("content-length", 0))
    if declared <= limit:
        async for piece in request.stream():
            data += piece
            if len(data) > limit:
                break
    if max(declared, len(data)) > limit:
        raise ApiError(413, f"the body is larger than the limit of {limit} bytes")
    return bytes(data)


async def _end_with_connection(request: Request, generation: Generation) -> None:
    """The message comes when the client leaves, and also once the response is complete."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    generation.end(ApiError(_GONE, "the client has left"))


def build_app(service: Service) -> FastAPI:
    assert service.llm.tokenizer
    settings, spell = service.settings, token_speller(service.llm.tokenizer)
    app, watchers = FastAPI(openapi_url=None), set()
    card = {
        "id": settings.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "paddle_moe",
        "max_model_len": service.llm.limits.max_length,
    }

    async def authorize(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if not settings.api_key:
            if "origin" in request.headers:  # or any web page could use a server on this machine
                raise ApiError(403, "a request from a web page needs a server with an API key")
        elif scheme.lower() != "bearer" or not secrets.compare_digest(
            key.encode("latin-1"), settings.api_key.encode()
        ):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    def require_model(name: str | None) -> None:
        if name not in (None, settings.model_name):
            raise ApiError(
                404,
                f"this server has only the model {settings.model_name}",
                "model",
                "model_not_found",
            )

    async def generate(request: Request, kind: type[Body]) -> Response:
        arrival = time.monotonic()
        service.require_room(1)
        try:
            data = await asyncio.wait_for(_read(request, settings.max_body_bytes), STALL_SECONDS)
        except (asyncio.TimeoutError, ClientDisconnect):
            raise ApiError(408, f"the body did not arrive within {STALL_SECONDS} s") from None
        body = parse(kind, data)
        require_model(body.model)
        generation = await service.start(body, len(data), arrival)
        watchers.add(watcher := asyncio.create_task(_end_with_connection(request, generation)))
        watcher.add_done_callback(watchers.discard)
        reply = Reply(body, generation, settings.model_name, spell)
        if body.stream:
            return StreamingResponse(
                reply.events(), 200, {"Cache-Control": "no-cache"}, "text/event-stream"
            )
        return Response(await reply.whole(), media_type="application/json")

    guarded = [Depends(authorize)]

    @app.post("/v1/chat/completions", dependencies=guarded)
    async def chat(request: Request) -> Response:
        return await generate(request, ChatBody)

    @app.post("/v1/completions", dependencies=guarded)
    async def complete(request: Request) -> Response:
        return await generate(request, CompletionBody)

    @app.get("/v1/models", dependencies=guarded)
    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}", dependencies=guarded)
    async def model(name: str) -> Response:
        require_model(name)
        return _json(card)

    @app.get("/metrics", dependencies=guarded)
    async def metrics() -> Response:
        status = await asyncio.wrap_future(service.engine.status())
        return Response(service.metrics.text(status, service.load), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Response:
        return _json({"status": "failed"}, 503) if service.failure else _json({"status": "ok"})

    @app.exception_handler(ApiError)
    @app.exception_handler(HTTPException)
    async def refuse(_: Request, error: ApiError | HTTPException) -> Response:
        error = error if isinstance(error, ApiError) else ApiError(error.status_code, error.detail)
        service.metrics.refusals.labels(error.status).inc()
        return _json(error.body(), error.status)

    return app


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: Any) -> None:
        if sig == signal.SIGINT:
            if self.should_exit:
                os._exit(128 + sig)  # the ranks end by themselves
            print("Finishing the running requests; Ctrl-C again drops them.", file=sys.stderr)
        super().handle_exit(sig, frame)


async def _serve(llm: LLM, settings: Settings, listener: socket.socket) -> None:
    service = Service(llm, settings)
    try:
        config = uvicorn.Config(
            build_app(service), access_log=False, log_level="warning", lifespan="off"
        )
        host, port = listener.getsockname()[:2]
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        print(f"Serving {settings.model_name} at {address}", file=sys.stderr, flush=True)
        await _Server(config).serve([listener])
    finally:
        service.engine.stop()


def serve(llm: LLM, settings: Settings, listener: socket.socket) -> None:
    """Returns after SIGTERM, once the requests that were running have finished."""
    if not llm.tokenizer:
        raise ValueError("serve needs a model with a tokenizer, such as tokenizer.json")
    # uvicorn raises the signal again when it has shut down.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    asyncio.run(_serve(llm, settings, listener))
