"""Checks messages in OpenAI's format, and converts them to what chat templates expect."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

Messages = Sequence[Mapping[str, Any]]

# Parsing JSON holds the GIL for about a microsecond a value, so the number of values is limited.
_MAX_ARGUMENT_VALUES = 1 << 18
_MEDIA = re.compile(r"(input_)?(image|audio|video)(s|_url|_info)?")


class Arguments(dict[str, Any]):
    """A tool call's arguments, which a template can use as either an object or a JSON string."""

    def __str__(self) -> str:
        return json.dumps(self, ensure_ascii=False)

    def __add__(self, text: str) -> str:
        return str(self) + text

    def __radd__(self, text: str) -> str:
        return text + str(self)


def _arguments_text(call: Any) -> str | None:
    function = call.get("function") if isinstance(call, Mapping) else None
    text = function.get("arguments") if isinstance(function, Mapping) else None
    return text if isinstance(text, str) else None


def _with_parsed_arguments(call: Any) -> Any:
    if (text := _arguments_text(call)) is None:
        return call
    try:
        parsed = json.loads(text or "{}")
    except (ValueError, RecursionError):  # a model may write what is not JSON
        return call
    arguments = Arguments(parsed) if isinstance(parsed, dict) else text
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, list) and not value)


def refuse_media(entry: Any, place: str) -> None:
    """Refuses a message or a part that has an image, audio or video, as its type or as a key."""
    if not isinstance(entry, Mapping):
        return
    for name in (entry.get("type"), *(key for key in entry if not _is_empty(entry[key]))):
        if isinstance(name, str) and _MEDIA.fullmatch(name):
            raise ValueError(f"{place} has {name}, but only a model's text input is supported")


def _joined(parts: list[Any], place: str) -> str:
    for part in parts:
        refuse_media(part, place)
        if not (isinstance(part, Mapping) and isinstance(part.get("text"), str)):
            kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
            raise ValueError(f"messages may hold only text parts, got {kind!s:.40}")
    return "".join(part["text"] for part in parts)


def _normalized(given: Any, place: str) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise ValueError(f"{place} must be a dict with a 'role'")
    refuse_media(given, place)
    # Templates test whether a key such as tool_calls is present, so keys without a value must go.
    message = {key: value for key, value in given.items() if value is not None}
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise ValueError(f"{place} must have 'tool_calls' that are a list")
        message["tool_calls"] = calls
    content = message.get("content")
    if isinstance(content, list):
        content = _joined(content, place)
    elif content is None and not calls and message["role"] in ("assistant", "tool"):
        content = ""
    if not isinstance(content, str) and not (calls and content is None):
        raise ValueError(f"{place} must have a 'content' that is a string")
    return message | {"content": content}


def normalize(messages: Messages) -> Messages:
    """In the result, each `content` is a string, or None in a message with tool calls."""
    if isinstance(messages, str | Mapping) or not messages:
        raise ValueError("messages must be a list of one or more {'role': ..., 'content': ...}")
    normalized = [_normalized(each, f"messages[{index}]") for index, each in enumerate(messages)]
    calling = [message for message in normalized if "tool_calls" in message]
    texts = (_arguments_text(call) or "" for message in calling for call in message["tool_calls"])
    if sum(text.count(mark) for text in texts for mark in "[{,") > _MAX_ARGUMENT_VALUES:
        raise ValueError(
            f"messages may have at most {_MAX_ARGUMENT_VALUES} brackets and commas in tool calls"
        )
    for message in calling:
        message["tool_calls"] = list(map(_with_parsed_arguments, message["tool_calls"]))
    return normalized
