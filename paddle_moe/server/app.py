"""The HTTP routes and their authentication."""

import asyncio
import json
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from paddle_moe.server.bodies import Body, ChatBody, CompletionBody
from paddle_moe.server.config import STALL_SECONDS
from paddle_moe.server.errors import ApiError
from paddle_moe.server.replies import Reply, token_decoder
from paddle_moe.server.service import Service

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
# nginx's status for a client that has disconnected. It appears only in the metrics.
_CLIENT_CLOSED = 499


def _json(value: Any, status: int = 200) -> Response:
    """The JSON is ASCII, because an error may quote a lone surrogate that UTF-8 cannot encode."""
    return Response(json.dumps(value), status, _HEADERS.get(status), "application/json")


def _too_large(limit: int) -> ApiError:
    return ApiError(413, f"the body is larger than the limit of {limit} bytes")


async def _read(request: Request, limit: int, count: Callable[[int], None]) -> bytes:
    data = bytearray()
    async for piece in request.stream():
        data += piece
        if len(data) > limit:
            raise _too_large(limit)
        count(len(data))
    return bytes(data)


async def _disconnection(request: Request) -> None:
    """Returns when the client disconnects, or when the response is complete."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


def _api_key(request: Request, keys: Sequence[str]) -> str:
    """Returns the request's valid API key, or an empty string if the server has no keys."""
    if not keys:
        if "origin" in request.headers:  # otherwise any web page could call a local server
            raise ApiError(403, "a request from a web page needs a server with an API key")
        return ""
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    matches = [key for key in keys if secrets.compare_digest(given.encode("latin-1"), key.encode())]
    if scheme.lower() != "bearer" or not matches:
        raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
    return matches[0]


def build_app(service: Service) -> FastAPI:
    tokenizer = service.llm.builder.require_tokenizer("serve")
    config, decode = service.config, token_decoder(tokenizer)
    app, watchers = FastAPI(openapi_url=None), set()
    model_card = {
        "id": config.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "paddle_moe",
        "max_model_len": service.llm.limits.max_length,
    }

    async def authorize(request: Request) -> None:
        request.state.api_key = _api_key(request, config.api_keys)

    async def generate(request: Request, kind: type[Body]) -> Response:
        arrival, limit = time.monotonic(), config.max_body_bytes
        if int(request.headers.get("content-length", 0)) > limit:
            raise _too_large(limit)
        with service.arrival() as count:
            try:
                data = await asyncio.wait_for(_read(request, limit, count), STALL_SECONDS)
            except (asyncio.TimeoutError, ClientDisconnect):
                raise ApiError(408, f"the body did not arrive within {STALL_SECONDS} s") from None
            watchers.add(watcher := asyncio.create_task(_disconnection(request)))
            watcher.add_done_callback(watchers.discard)
            preparing = asyncio.ensure_future(service.prepare(kind, data, request.state.api_key))
            del data
            await asyncio.wait([preparing, watcher], return_when=asyncio.FIRST_COMPLETED)
            disconnected = ApiError(_CLIENT_CLOSED, "the client has disconnected")
            if preparing.cancel():
                raise disconnected
        options, jobs = preparing.result()
        generation = service.start(jobs, options.n, arrival)
        watcher.add_done_callback(lambda _: generation.end(disconnected))
        reply = Reply(options, generation, config.model_name, decode)
        if options.stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(reply.events(), 200, headers, "text/event-stream")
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
        return _json({"object": "list", "data": [model_card]})

    @app.get("/v1/models/{name:path}", dependencies=guarded)
    async def model(name: str) -> Response:
        service.require_model(name)
        return _json(model_card)

    @app.get("/metrics", dependencies=guarded)
    async def metrics() -> Response:
        status = await service.status()
        return Response(service.metrics.text(status, service.load), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Response:
        return _json({"status": "failed"}, 503) if service.failure else _json({"status": "ok"})

    @app.exception_handler(ApiError)
    @app.exception_handler(HTTPException)
    async def error_response(_: Request, error: ApiError | HTTPException) -> Response:
        error = error if isinstance(error, ApiError) else ApiError(error.status_code, error.detail)
        service.metrics.errors.labels(error.status).inc()
        return _json(error.body(), error.status)

    return app
