"""The JSON Lines files of PaddleNLP's predictor."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

Texts = str | list[str]


class Example(NamedTuple):
    place: str
    """For messages."""
    source: Texts
    """A list holds the user's turns of a chat."""
    target: Texts

    @property
    def messages(self) -> list[dict[str, str]]:
        if isinstance(self.source, str):
            return [{"role": "user", "content": self.source}]
        messages = []
        for question, answer in zip(self.source[:-1], self.target, strict=False):
            messages += [
                {"role": "user", "content": question},
                {"role": "assistant", "content": answer},
            ]
        return [*messages, {"role": "user", "content": self.source[-1]}]

    def first_turn(self) -> "Example":
        if isinstance(self.source, str):
            return self
        return Example(self.place, self.source[0], self.target[0])

    def record(self, output: str) -> dict[str, Any]:
        if isinstance(self.source, str):
            return {"src": self.source, "tgt": self.target, "output": output}
        return {
            "src": list(zip(self.source, self.target, strict=True)),
            "tgt": "",
            "output": output,
        }


def _are_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(text, str) for text in value)


def _example(line: bytes, place: str) -> Example:
    fields = json.loads(line.decode("utf-8-sig").rstrip("\r\n"))
    if not isinstance(fields, dict) or "src" not in fields:
        raise ValueError('it must be a JSON object with "src"')
    source, target = fields["src"], fields.get("tgt")
    if isinstance(source, str):
        target = "" if target is None else target
    elif _are_texts(source) and source:
        target = [] if target is None else [target] if isinstance(target, str) else target
        if not _are_texts(target) or len(source) - len(target) not in (0, 1):
            raise ValueError('"tgt" must list a reply to each turn of "src", the last one optional')
        target = [*target, ""][: len(source)]
    else:
        raise ValueError('"src" must be a string, or a list of the turns of a chat')
    json.dumps([source, target], ensure_ascii=False).encode()  # a lone surrogate cannot be written
    return Example(place, source, target)


def read_examples(path: Path) -> Iterator[Example]:
    with path.open("rb") as lines:
        for number, line in enumerate(lines, start=1):
            place = f"{path}, line {number}"
            try:
                if line.decode("utf-8-sig").strip():
                    yield _example(line, place)
            except json.JSONDecodeError as error:
                raise ValueError(
                    f"{place}: not JSON: {error.msg} at column {error.colno}. "
                    'Each line must be one whole object, such as {"src": "Hello"}'
                ) from None
            except UnicodeError as error:
                raise ValueError(f"{place}: not valid UTF-8 text: {error}") from None
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{place}: {error}") from None


def check_output(path: Path, data_file: Path | None) -> None:
    """Finds, without touching the file, what would go wrong once the model is loaded."""
    if data_file and path.exists() and path.samefile(data_file):
        raise ValueError(f"--output_file {path} is the data file, which it would overwrite")
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"--output_file {path} must be a file in a folder that exists")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"--output_file {path} is not writable")


class OrderedOutput:
    """Writes each record once all before it are written. The file is replaced at the first one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: Any = None
        self._waiting: dict[int, bytes] = {}
        self._whole_bytes = self.written = 0

    def add(self, index: int, record: dict[str, Any]) -> None:
        self._waiting[index] = json.dumps(record, ensure_ascii=False).encode() + b"\n"
        while self.written in self._waiting:
            self._write(self._waiting.pop(self.written))

    def close(self) -> None:
        """Also writes the records that are still waiting for earlier ones."""
        for index in sorted(self._waiting):
            self._write(self._waiting.pop(index))
        if self._file:
            self._file.close()

    def _write(self, line: bytes) -> None:
        try:
            self._file = self._file or self._path.open("wb", buffering=0)
            done = 0
            while done < len(line):
                done += self._file.write(line[done:])
        except OSError as error:
            self._waiting.clear()
            with suppress(OSError):
                os.truncate(self._path, self._whole_bytes)
            raise OSError(f"cannot write {self._path}: {error.strerror}") from None
        self._whole_bytes += len(line)
        self.written += 1
