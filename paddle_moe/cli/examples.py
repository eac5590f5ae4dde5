"""Reads the input file of PaddleNLP's predictor.py, and builds the records of its output file."""

import codecs
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from paddle_moe.text.messages import refuse_media

Texts = str | list[str]

_MAX_LINE_BYTES = 64 << 20
_MAX_ARRAY_BYTES = 1 << 30
# Where multimodal data sets list a line's files. Other keys are only copied to the output.
_MEDIA_KEYS = ("images", "audios", "videos", "image_info", "video_info")


class Example(NamedTuple):
    location: str
    """The file and line, for error messages."""
    source: Texts
    """A prompt, or a list of the user's turns in a chat."""
    target: Texts
    fields: Mapping[str, Any] = {}
    """Every field of the input line. They are copied to the output."""

    @property
    def messages(self) -> list[dict[str, str]]:
        if isinstance(self.source, str):
            return [{"role": "user", "content": self.source}]
        messages = []
        for question, answer in zip(self.source[:-1], self.target, strict=False):
            messages.append({"role": "user", "content": question})
            messages.append({"role": "assistant", "content": answer})
        return [*messages, {"role": "user", "content": self.source[-1]}]

    def first_turn(self) -> "Example":
        if isinstance(self.source, str):
            return self
        return self._replace(source=self.source[0], target=self.target[0])

    def tail(self, characters: int) -> "Example":
        """Cuts the prompt to its last `characters`. Returns `self` if it is no longer than that."""
        if isinstance(self.source, str):
            is_long = len(self.source) > characters
            return self._replace(source=self.source[-characters:]) if is_long else self
        texts = [message["content"] for message in self.messages]
        kept: list[str] = []
        for text in reversed(texts):
            if characters <= 0 and len(kept) % 2:  # a chat starts with the user
                break
            kept.append(text[-characters:] if characters > 0 else "")
            characters -= len(text) + 1
        kept.reverse()
        return self if kept == texts else self._replace(source=kept[::2], target=[*kept[1::2], ""])

    def record(self, output: str) -> dict[str, Any]:
        if isinstance(self.source, str):
            return {**self.fields, "src": self.source, "tgt": self.target, "output": output}
        turns = list(zip(self.source, self.target, strict=True))
        return {**self.fields, "src": turns, "tgt": "", "output": output}


def _are_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(text, str) for text in value)


def _example(fields: Any, location: str) -> Example:
    if not isinstance(fields, dict) or "src" not in fields:
        raise ValueError('it must be a JSON object with "src"')
    source, target = fields["src"], fields.get("tgt")
    refuse_media({key: fields.get(key) for key in _MEDIA_KEYS}, "it")
    for part in source if isinstance(source, list) else [source]:
        refuse_media(part, '"src"')
    if isinstance(source, str):
        target = "" if target is None else target
    elif _are_texts(source) and source:
        target = [] if target is None else [target] if isinstance(target, str) else target
        if not _are_texts(target) or len(source) - len(target) not in (0, 1):
            raise ValueError('"tgt" must list a reply to each turn of "src", the last one optional')
        target = [*target, ""][: len(source)]
    else:
        raise ValueError('"src" must be a string, or a list of the turns of a chat')
    json.dumps(fields, ensure_ascii=False).encode()  # a lone surrogate cannot be written
    return Example(location, source, target, fields)


@contextmanager
def _errors_at(location: str) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{location}: not JSON: {error.msg} at column {error.colno}. "
            'Each line must be one whole object, such as {"src": "Hello"}'
        ) from None
    except UnicodeError as error:
        raise ValueError(f"{location}: not valid UTF-8 text: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{location}: {error}") from None


def _array_examples(path: Path, data: bytes) -> Iterator[Example]:
    with _errors_at(str(path)):
        if len(data) > _MAX_ARRAY_BYTES:
            raise ValueError(f"a JSON array is limited to {_MAX_ARRAY_BYTES} bytes; use JSON Lines")
        try:
            items = json.loads(data.decode("utf-8-sig"))
        except json.JSONDecodeError as error:
            raise ValueError(f"it starts as one JSON array, but is not: {error}") from None
    for number, item in enumerate(items, start=1):
        with _errors_at(location := f"{path}, item {number}"):
            yield _example(item, location)


def read_examples(path: Path) -> Iterator[Example]:
    """The file is JSON Lines, or one JSON array."""
    with path.open("rb") as file:
        blank_lines = 0
        for number, line in enumerate(iter(partial(file.readline, _MAX_LINE_BYTES + 1), b""), 1):
            start = line.removeprefix(codecs.BOM_UTF8).lstrip()[:1]
            if start == b"[" and number == blank_lines + 1:
                rest = file.read(_MAX_ARRAY_BYTES)
                yield from _array_examples(path, b"\n" * blank_lines + line + rest)
                return
            with _errors_at(location := f"{path}, line {number}"):
                if len(line) > _MAX_LINE_BYTES:
                    raise ValueError(f"a line is limited to {_MAX_LINE_BYTES} bytes")
                if (text := line.decode("utf-8-sig").rstrip("\r\n")).strip():
                    yield _example(json.loads(text), location)
                else:
                    blank_lines += 1
