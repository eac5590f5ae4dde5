"""The response bodies, as one JSON object or as server-sent events."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from functools import lru_cache
from typing import Any

from paddle_moe.engine.jobs import Delta
from paddle_moe.server.bodies import ReplyOptions
from paddle_moe.server.errors import ApiError
from paddle_moe.server.service import Generation
from paddle_moe.text.tokenizer import Tokenizer

Json = dict[str, Any]
TokenDecoder = Callable[[int], str]
# JSON has no infinity, and this is what OpenAI sends for it.
_MIN_LOGPROB = -9999.0


def token_decoder(tokenizer: Tokenizer) -> TokenDecoder:
    """Each token is decoded after a dummy one, or it could lose its leading space."""
    anchor = tokenizer.encode("a", add_special_tokens=False)
    skipped = len(tokenizer.decode(anchor, skip_special_tokens=False))
    return lru_cache(1 << 16)(
        lambda token: tokenizer.decode([*anchor, token], skip_special_tokens=False)[skipped:]
    )


def _event(value: Json) -> str:
    return f"data: {json.dumps(value)}\n\n"


def _role_chunk(index: int) -> Json:
    delta = {"role": "assistant", "content": ""}
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}


class Reply:
    def __init__(
        self, options: ReplyOptions, generation: Generation, model: str, decode: TokenDecoder
    ) -> None:
        self._options, self._generation, self._decode = options, generation, decode
        self._offsets = [0] * options.num_choices
        chat_object = "chat.completion.chunk" if options.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if options.is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if options.is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self) -> str:
        deltas: list[list[Delta]] = [[] for _ in self._offsets]
        async for delta in self._generation:
            deltas[delta.job_index].append(delta)

        def value() -> Json:
            return self._head | {"usage": self._usage(), "choices": [*map(self._choice, deltas)]}

        if self._options.num_top_logprobs is None:
            return json.dumps(value())
        # Log-probabilities can take seconds to write. Unlike `dumps`, `iterencode` shares the GIL.
        return await asyncio.to_thread(lambda: "".join(json.JSONEncoder().iterencode(value())))

    async def events(self) -> AsyncIterator[str]:
        include_usage = self._options.include_usage
        head = self._head | ({"usage": None} if include_usage else {})
        opened = 0
        try:
            async for delta in self._generation:
                # OpenAI's client needs an empty first chunk for each choice, in index order. It is
                # held until there is a token, because load testers time the first event.
                while self._options.is_chat and opened <= delta.job_index:
                    yield _event(head | {"choices": [_role_chunk(opened)]})
                    opened += 1
                yield _event(head | {"choices": [self._choice([delta])]})
        except ApiError as error:
            yield _event(error.body())
            return
        if include_usage:
            yield _event(head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _usage(self) -> Json:
        counts = self._generation
        return {
            "prompt_tokens": counts.prompt_tokens,
            "completion_tokens": counts.completion_tokens,
            "total_tokens": counts.prompt_tokens + counts.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": counts.cached_tokens},
        }

    def _choice(self, deltas: Sequence[Delta]) -> Json:
        text, logprobs = "".join(delta.text for delta in deltas), None
        if self._options.num_top_logprobs is not None:
            logprobs = self._logprobs([delta for delta in deltas if not delta.is_stop_token])
        content: Json = {"text": text}
        if self._options.is_chat and self._options.stream:
            content = {"delta": {"content": text}}
        elif self._options.is_chat:
            content = {"message": {"role": "assistant", "content": text}}
        return {
            "index": deltas[0].job_index,
            **content,
            "logprobs": logprobs,
            "finish_reason": deltas[-1].output.finish_reason,
        }

    def _entry(self, token: int | None, logprob: float) -> Json:
        assert token is not None
        text = self._decode(token)
        is_valid_utf8 = "\ufffd" not in text
        return {
            "token": text,
            "logprob": max(logprob, _MIN_LOGPROB),
            "bytes": list(text.encode()) if is_valid_utf8 else None,
        }

    def _entry_with_top(self, delta: Delta) -> Json:
        output = delta.output
        top = [self._entry(*pair) for pair in output.top_logprobs]
        return self._entry(output.token_id, output.logprob) | {"top_logprobs": top}

    def _logprobs(self, deltas: Sequence[Delta]) -> Json:
        entries, offsets = [self._entry_with_top(delta) for delta in deltas], []
        if self._options.is_chat:
            return {"content": entries}
        for delta, entry in zip(deltas, entries, strict=True):
            offsets.append(self._offsets[delta.job_index])
            self._offsets[delta.job_index] += len(entry["token"] if entry["bytes"] else delta.text)
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            # Reversed, so that the most likely token wins among those with the same text.
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in entry["top_logprobs"][::-1]}
                for entry in entries
            ],
            "text_offset": offsets,
        }
