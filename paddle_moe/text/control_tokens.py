"""Stops a chat's messages from injecting the control tokens that give the chat its structure.

A mark is put after each character of the caller's strings that could start a control token. If
there is any such character, the marked chat is rendered too. However the template slices or joins
strings, the control tokens that are still intact in that text are the template's own.
"""

import re
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

from paddle_moe.text.backend import TokenizerBackend
from paddle_moe.text.chat_template import ChatTemplate
from paddle_moe.text.messages import Arguments, Messages
from paddle_moe.text.patterns import any_of

# Digits pass unchanged through a template's filters, such as tojson and upper.
_MARK = str(10**15 + secrets.randbelow(10**15))
# Some models do not flag their turn markers as special. DeepSeek's markers have fullwidth bars.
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
        # A token that starts with a letter is marked only where all of it appears, because a mark
        # after every such letter would corrupt roles and keys.
        self._starts = {text[0] if _can_start_a_marker(text) else text for text in self._ids}
        tags = set(_TAG.findall(template_source))
        self._plain_tags = tags - self._ids.keys()
        self._assistant_tags = self._plain_tags | {
            text for text in self._ids if _TAG.fullmatch(text) and not added[text].special
        }

    def protect(
        self,
        text: str,
        token_ids: list[int],
        template: ChatTemplate,
        messages: Messages,
        variables: Mapping[str, Any],
    ) -> list[int]:
        """Takes the rendered chat and its ids, and returns ids with no injected control token."""
        injected: set[str] = set()

        def mark(value: Any, kept_tags: set[str] = self._plain_tags) -> Any:
            if isinstance(value, str):
                injected.update(set(self._splitter.findall(value)) - kept_tags)
                return self._mark(value, kept_tags)
            if isinstance(value, Mapping):
                kind = Arguments if isinstance(value, Arguments) else dict
                return kind(map(mark, value.items()))
            if isinstance(value, Iterator):  # already consumed, so it must not count as unchanged
                return map(mark, value)
            return list(map(mark, value)) if isinstance(value, list | tuple) else value

        def mark_message(message: Mapping[str, Any]) -> dict[str, Any]:
            answer_keys = _ANSWER_KEYS if message["role"] == "assistant" else ()
            return {
                mark(key): mark(value, self._assistant_tags) if key in answer_keys else mark(value)
                for key, value in message.items()
            }

        marked_variables = {
            name: value if name.endswith("_token") else mark(value)
            for name, value in variables.items()
        }
        marked_messages = [*map(mark_message, messages)]
        if marked_messages != messages or marked_variables != variables:
            text = template.render(marked_messages, **marked_variables)
        parts = self._splitter.split(text)
        # The template can also form a control token by joining or slicing harmless strings.
        control_ids = set(self._ids.values())
        if not injected and len(parts) // 2 >= sum(token in control_ids for token in token_ids):
            return token_ids
        parts[::2] = (part.replace(_MARK, "") for part in parts[::2])
        return self._backend.encode_parts(parts, self._ids)

    def _mark(self, text: str, kept_tags: set[str]) -> str:
        for start in self._starts:
            text = text.replace(start, start[0] + _MARK + start[1:])
        for tag in kept_tags if _MARK in text else ():
            text = text.replace(tag[0] + _MARK + tag[1:], tag)
        return text
