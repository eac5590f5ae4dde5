"""Keeps a chat's messages from writing the tokens that give the chat its structure.

The chat is rendered a second time, with a mark behind each character of the caller's strings that
could start such a token. Whatever the template then cuts or joins, the tokens that are still whole
are its own.
"""

import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from paddle_moe.text.backend import TokenizerBackend
from paddle_moe.text.messages import Arguments, Messages
from paddle_moe.text.patterns import any_of

# Digits pass unchanged through a template's filters, such as tojson and upper.
_MARK = str(10**15 + secrets.randbelow(10**15))
# Some models do not flag their turns' markers as special. DeepSeek's have fullwidth bars.
_BETWEEN_BARS = re.compile(r"<[|｜].+[|｜]>")
# A tag such as </think>, which a model writes in its answers and a template may look for.
_TAG = re.compile(r"</?[A-Za-z_]+>|\[/?[A-Z_]+\]")
_ANSWER_KEYS = ("content", "reasoning_content", "reasoning")


def _can_start_a_marker(text: str) -> bool:
    return not (text[0].isalnum() or text[0].isspace())


class ControlTokens:
    """The special tokens, and the other added tokens that a template uses as markers."""

    def __init__(self, backend: TokenizerBackend, template_source: str) -> None:
        self._backend, added = backend, backend.added_tokens()
        self._ids = {
            text: token.id
            for text, token in added.items()
            if token.special
            or _BETWEEN_BARS.fullmatch(text)
            or (_can_start_a_marker(text) and text in template_source)
            if len(text) > 1 and token.id in backend.encode(text)
        }
        self._splitter = re.compile(f"({any_of(self._ids)})")
        # A token that starts with a letter is marked only where all of it appears, as marks behind
        # every such letter would change roles and keys.
        self._starts = {text[0] if _can_start_a_marker(text) else text for text in self._ids}
        tags = set(_TAG.findall(template_source))
        self._plain_tags = tags - self._ids.keys()
        self._assistant_tags = self._plain_tags | {
            text for text in self._ids if _TAG.fullmatch(text) and not added[text].special
        }

    def protect(
        self,
        token_ids: list[int],
        render: Callable[..., str],
        messages: Messages,
        variables: Mapping[str, Any],
    ) -> list[int]:
        """The rendered chat's `token_ids`, or other ids if the caller's strings wrote a token."""
        written: set[str] = set()

        def mark(value: Any, kept_tags: set[str] = self._plain_tags) -> Any:
            if isinstance(value, str):
                written.update(set(self._splitter.findall(value)) - kept_tags)
                return self._mark(value, kept_tags)
            if isinstance(value, Mapping):
                kind = Arguments if isinstance(value, Arguments) else dict
                return kind(map(mark, value.items()))
            return list(map(mark, value)) if isinstance(value, list | tuple) else value

        def mark_message(message: Mapping[str, Any]) -> dict[str, Any]:
            own_words = _ANSWER_KEYS if message["role"] == "assistant" else ()
            return {
                mark(key): mark(value, self._assistant_tags) if key in own_words else mark(value)
                for key, value in message.items()
            }

        marked_variables = {
            name: value if name.endswith("_token") else mark(value)
            for name, value in variables.items()
        }
        parts = self._splitter.split(render([*map(mark_message, messages)], **marked_variables))
        # A token can also come about without being written, where the template joins or cuts text.
        control_ids = set(self._ids.values())
        if not written and len(parts) // 2 >= sum(token in control_ids for token in token_ids):
            return token_ids
        parts[::2] = (part.replace(_MARK, "") for part in parts[::2])
        return self._backend.encode_parts(parts, self._ids)

    def _mark(self, text: str, kept_tags: set[str]) -> str:
        for start in self._starts:
            text = text.replace(start, start[0] + _MARK + start[1:])
        for tag in kept_tags if _MARK in text else ():
            text = text.replace(tag[0] + _MARK + tag[1:], tag)
        return text
