"""The bodies of responses, whole or as server-sent events."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from functools import lru_cache
from typing import Any

from paddle_moe.engine.jobs import Delta
from paddle_moe.server.bodies import ReplyForm
from paddle_moe.server.errors import ApiError
from paddle_moe.server.service import Generation
from paddle_moe.text.tokenizer import Tokenizer

Json = dict[str, Any]
# JSON has no infinity, and this is what OpenAI sends for it.
_LEAST_LOGPROB = -9999.0


def token_speller(tokenizer: Tokenizer) -> Callable[[int], str]:
    """A token is decoded behind another, as at the start of a text it can lose its space."""
    anchor = tokenizer.encode("a", add_special_tokens=False)
    skipped = len(tokenizer.decode(anchor, skip_special_tokens=False))
    return lru_cache(1 << 16)(
        lambda token: tokenizer.decode([*anchor, token], skip_special_tokens=False)[skipped:]
    )


def _event(value: Json) -> str:
    return f"data: {json.dumps(value)}\n\n"


def _opening(index: int) -> Json:
    delta = {"role": "assistant", "content": ""}
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}


class Reply:
    def __init__(
        self, form: ReplyForm, generation: Generation, model: str, spell: Callable[[int], str]
    ) -> None:
        self._form, self._generation, self._spell = form, generation, spell
        self._offsets = [0] * form.choices
        chat_object = "chat.completion.chunk" if form.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._form.is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if self._form.is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self) -> str:
        deltas: list[list[Delta]] = [[] for _ in self._offsets]
        async for delta in self._generation:
            deltas[delta.job_index].append(delta)

        def value() -> Json:
            return self._head | {"usage": self._usage(), "choices": [*map(self._choice, deltas)]}

        if self._form.alternatives is None:
            return json.dumps(value())
        # Log-probabilities can take seconds to write. Unlike `dumps`, `iterencode` shares the GIL.
        return await asyncio.to_thread(lambda: "".join(json.JSONEncoder().iterencode(value())))

    async def events(self) -> AsyncIterator[str]:
        with_usage = self._form.with_usage
        head = self._head | ({"usage": None} if with_usage else {})
        opened = 0
        try:
            async for delta in self._generation:
                # OpenAI's client needs each choice to open in order, and with nothing in it. That
                # waits for a token, as load testers time the first event.
                while self._form.is_chat and opened <= delta.job_index:
                    yield _event(head | {"choices": [_opening(opened)]})
                    opened += 1
                yield _event(head | {"choices": [self._choice([delta])]})
        except ApiError as error:
            yield _event(error.body())
            return
        if with_usage:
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
        if self._form.alternatives is not None:
            logprobs = self._logprobs([delta for delta in deltas if not delta.is_stop_token])
        chat = (
            {"delta": {"content": text}}
            if self._form.stream
            else {"message": {"role": "assistant", "content": text}}
        )
        return {
            "index": deltas[0].job_index,
            **(chat if self._form.is_chat else {"text": text}),
            "logprobs": logprobs,
            "finish_reason": deltas[-1].output.finish_reason,
        }

    def _entry(self, token: int | None, logprob: float) -> Json:
        assert token is not None
        text = self._spell(token)
        is_whole = "\ufffd" not in text
        return {
            "token": text,
            "logprob": max(logprob, _LEAST_LOGPROB),
            "bytes": list(text.encode()) if is_whole else None,
        }

    def _entries(self, delta: Delta) -> Json:
        output = delta.output
        top = [self._entry(*pair) for pair in output.top_logprobs]
        return self._entry(output.token_id, output.logprob) | {"top_logprobs": top}

    def _logprobs(self, deltas: Sequence[Delta]) -> Json:
        entries, offsets = [self._entries(delta) for delta in deltas], []
        if self._form.is_chat:
            return {"content": entries}
        for delta, entry in zip(deltas, entries, strict=True):
            offsets.append(self._offsets[delta.job_index])
            self._offsets[delta.job_index] += len(entry["token"] if entry["bytes"] else delta.text)
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            # Reversed, so that of tokens that are spelled alike the likeliest stays.
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in entry["top_logprobs"][::-1]}
                for entry in entries
            ],
            "text_offset": offsets,
        }
