"""Writes `predict`'s answers so that a crash loses no finished answer and no earlier output file.

Each answer is appended to a journal beside the output file as soon as it is finished. The output
file is only ever replaced whole.
"""

import errno
import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

Record = dict[str, Any]


def _line(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode() + b"\n"


def _is_stream(path: Path) -> bool:
    """Whether `path` is a pipe, a device, or an open descriptor, even one of a regular file."""
    is_descriptor = os.path.abspath(path).startswith(("/dev/std", "/dev/fd/", "/proc/"))
    return is_descriptor or (path.exists() and not path.is_file())


def _journal_of(path: Path) -> Path:
    return Path(f"{path.resolve()}.partial")


def check_output(path: Path, data_file: Path | None) -> None:
    """Raises, before the model is loaded, if the output cannot be written. It changes no file."""
    for written in (path, _journal_of(path)):
        if data_file and written.exists() and written.samefile(data_file):
            raise ValueError(f"--output_file: {written} is the data file, which it would overwrite")
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"--output_file {path} must be a file in a folder that exists")
    if path.exists() and not os.access(path, os.W_OK):
        raise ValueError(f"--output_file {path} is not writable")
    if not _is_stream(path) and not os.access(path.resolve().parent, os.W_OK):
        raise ValueError(f"--output_file {path} is in a folder that is not writable")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None


def _complete_records(lines: Iterable[bytes]) -> Iterator[Record]:
    """Skips the partial lines that a kill or a full disk can leave."""
    for line in lines:
        with suppress(ValueError):
            if isinstance(value := json.loads(line), dict):
                yield value


class StreamedAnswers:
    """Writes to a pipe or a device, in input order, as soon as each record's turn comes."""

    def __init__(self, path: Path) -> None:
        self.records: dict[int, Record] = {}
        self._path, self._file, self._next = path, path.open("ab"), 0

    def resume(self, unanswered: Sequence[Record]) -> None:
        raise ValueError(f"--resume needs an --output_file that is a file, not {self._path}")

    def add(self, index: int, record: Record, *, failed: bool) -> None:
        self.records[index] = record
        while self._next in self.records:
            self._file.write(_line(self.records[self._next]))
            self._next += 1
        self._file.flush()

    def close(self) -> str:
        with self._file:
            late = sorted(index for index in self.records if index > self._next)
            self._file.writelines(_line(self.records[index]) for index in late)
        return f"wrote {len(self.records)} lines to {self._path}"


class JournaledAnswers:
    def __init__(self, path: Path, keys: Sequence[str]) -> None:
        """`keys` has a hash for each input line, of its index, its prompt and the settings."""
        self.records: dict[int, Record] = {}
        self._name, self._path, self._keys = path, path.resolve(), keys
        self._journal_path = _journal_of(path)
        self._failures = 0
        with _writing(self._journal_path):
            self._journal = self._journal_path.open("a+b", buffering=0)
            self._copy_mode(self._journal_path)
        try:
            fcntl.flock(self._journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._journal.close()
            raise ValueError(f"another run is writing {path}") from None
        except OSError:  # some network file systems have no locks
            pass
        if self._journal.tell():
            self._append(b"\n")  # the last line may be incomplete

    def resume(self, unanswered: Sequence[Record]) -> None:
        """Reuses the journal's answers, but not the output file's, whose settings are unknown."""
        with self._journal_path.open("rb") as lines:
            outputs = {each.get("key"): each.get("output") for each in _complete_records(lines)}
        for index, key in enumerate(self._keys):
            if key in outputs:
                self.records[index] = unanswered[index] | {"output": outputs[key]}
        if outputs and not self.records:
            raise ValueError(
                f"--resume: the answers in {self._journal_path} are for another model, other "
                "settings or other prompts; give the flags of that run, or leave out --resume"
            )

    def add(self, index: int, record: Record, *, failed: bool) -> None:
        self.records[index] = record
        self._failures += failed
        if not failed:
            entry = {"line": index + 1, "output": record["output"], "key": self._keys[index]}
            self._append(_line(entry))

    def close(self) -> str:
        """Writes the output file if it should be replaced, and returns a summary for the user."""
        total, answered = len(self._keys), len(self.records) - self._failures
        kept = f"{answered} of {total} answers are kept in {self._journal_path}; --resume goes on"
        with self._journal:
            try:
                if len(self.records) == total and answered:
                    self._replace_output()
                elif self.records and not self._path.exists():
                    with suppress(OSError):  # the answers are safe in the journal
                        self._replace_output()
            except OSError as error:
                raise OSError(f"{error}. {kept}") from None
            if answered == total or not self._journal_path.stat().st_size:
                self._journal_path.unlink()
        if answered == total:
            return f"wrote {total} of {total} lines to {self._name}"
        return kept if answered else "no line was answered"

    def _append(self, data: bytes) -> None:
        with _writing(self._journal_path):
            while data:
                data = data[self._journal.write(data) :]

    def _copy_mode(self, target: Path) -> None:
        """Gives `target` the output file's permissions, so that private answers stay private."""
        with suppress(OSError):
            shutil.copymode(self._path, target)

    def _replace_output(self) -> None:
        new = Path(f"{self._journal_path}.new")
        try:
            with _writing(self._name):
                with new.open("wb") as file:
                    self._copy_mode(new)
                    file.writelines(_line(self.records[index]) for index in sorted(self.records))
                    file.flush()
                    os.fsync(file.fileno())
                try:
                    new.replace(self._path)
                except OSError as error:
                    if error.errno != errno.EBUSY:  # a bind-mounted file cannot be replaced
                        raise
                    shutil.copyfile(new, self._path)
        finally:
            new.unlink(missing_ok=True)


Answers = StreamedAnswers | JournaledAnswers


def open_answers(path: Path, keys: Sequence[str]) -> Answers:
    return StreamedAnswers(path) if _is_stream(path) else JournaledAnswers(path, keys)
