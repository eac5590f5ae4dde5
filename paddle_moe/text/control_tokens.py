"""Keeps a chat's messages from writing the tokens that give the chat its structure.

The chat is rendered a second time, with a mark behind each character of the caller's strings that
could start such a token. Whatever the template then cuts or joins, the tokens that are still whole
are its own.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from paddle_moe.text.codec import Codec
from paddle_moe.text.messages import Arguments, Messages
from paddle_moe.text.words import any_of

# Digits pass unchanged through a template's filters, such as tojson and upper.
_MARK = "70419283650"
# Some models do not flag their turns' markers as special. DeepSeek's have fullwidth bars.
_BETWEEN_BARS = re.compile(r"<[|｜].+[|｜]>")
# A tag such as </think>, which a model writes in its answers and a template may look for.
_TAG = re.compile(r"</?[A-Za-z_]+>|\[/?[A-Z_]+\]")


def _can_start_a_marker(text: str) -> bool:
    return not (text[0].isalnum() or text[0].isspace())


class ControlTokens:
    """The special tokens, and the other added tokens that a template uses as markers."""

    def __init__(self, codec: Codec, template_source: str) -> None:
        self._codec, added = codec, codec.added_tokens()
        self._ids = {
            text: token.id
            for text, token in added.items()
            if token.special
            or _BETWEEN_BARS.fullmatch(text)
            or (_can_start_a_marker(text) and text in template_source)
            if len(text) > 1 and token.id in codec.encode(text)
        }
        self._splitter = re.compile(f"({any_of(self._ids)})")
        # Marking every letter would also change roles and keys, so such tokens are marked whole.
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
        marked_messages = [
            self._mark(
                each, self._assistant_tags if each["role"] == "assistant" else self._plain_tags
            )
            for each in messages
        ]
        marked_variables = {
            name: value if name.endswith("_token") else self._mark(value, self._plain_tags)
            for name, value in variables.items()
        }
        parts = self._splitter.split(render(marked_messages, **marked_variables))
        control_ids = set(self._ids.values())
        if len(parts) // 2 >= sum(token in control_ids for token in token_ids):
            return token_ids
        parts[::2] = (text.replace(_MARK, "") for text in parts[::2])
        return self._codec.encode_parts(parts, self._ids)

    def _mark(self, value: Any, kept_tags: set[str]) -> Any:
        if isinstance(value, str):
            for start in self._starts:
                value = value.replace(start, start[0] + _MARK + start[1:])
            for tag in kept_tags if _MARK in value else ():
                value = value.replace(tag[0] + _MARK + tag[1:], tag)
            return value
        if isinstance(value, Mapping):
            kind = Arguments if isinstance(value, Arguments) else dict
            return kind(self._mark(pair, kept_tags) for pair in value.items())
        if isinstance(value, list | tuple):
            return [self._mark(item, kept_tags) for item in value]
        return value
