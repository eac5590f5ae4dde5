"""A model's JSON settings, read with errors that name the file and the key."""

import json
import math
from collections.abc import Collection
from typing import Any, Protocol

GENERATION_FILE = "generation_config.json"


class CheckpointError(ValueError):
    """The model's files are missing, damaged, or ask for something that is not implemented."""


class ModelFile(Protocol):
    """The part of `Path` that reads one of a model's small files. `str` names it in messages."""

    def exists(self) -> bool: ...

    def read_bytes(self) -> bytes: ...

    def read_text(self, encoding: str) -> str: ...


class ModelFolder(Protocol):
    """A model's files: a folder's `Path`, or a GGUF file that presents itself as such a folder."""

    def __truediv__(self, name: str, /) -> ModelFile: ...

    def exists(self) -> bool: ...

    def absolute(self) -> "ModelFolder": ...


def read_bytes(path: ModelFile) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None


class Config:
    """A JSON object. A key that is null counts as absent, and one with no default is required."""

    def __init__(self, values: Any, origin: str) -> None:
        if not isinstance(values, dict):
            raise CheckpointError(f"{origin} must be a JSON object")
        self.given = values
        self._values = {key: value for key, value in values.items() if value is not None}
        self.origin = origin

    @classmethod
    def read(cls, path: ModelFile, *, optional: bool = False) -> "Config":
        if optional and not path.exists():
            return cls({}, str(path))
        data = read_bytes(path)
        try:
            values = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} is not valid JSON: {error}") from None
        return cls(values, str(path))

    def with_defaults(self, **defaults: Any) -> "Config":
        """Adds defaults for the keys that the file leaves out. A key set to null stays absent."""
        return Config(defaults | self.given, self.origin)

    def with_values(self, **values: Any) -> "Config":
        return Config(self.given | values, self.origin)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def items(self) -> Collection[tuple[str, Any]]:
        return self._values.items()

    def get(self, key: str, default: Any = None) -> Any:
        return self._values.get(key, default)

    def refuse(self, key: str, reason: str) -> CheckpointError:
        return CheckpointError(f"{self.origin}: {key} {reason}")

    def _typed(self, key: str, default: Any, types: tuple[type, ...], description: str) -> Any:
        value = self.get(key, default)
        if value is None:
            raise self.refuse(key, "is missing")
        if type(value) not in types:
            raise self.refuse(key, f"must be {description}, got {value!r}")
        return value

    def count(
        self, key: str, default: int | None = None, *, minimum: int = 1, limit: int = 1 << 24
    ) -> int:
        value = self._typed(key, default, (int,), "an integer")
        if not minimum <= value <= limit:
            raise self.refuse(key, f"must be {minimum} to {limit}, got {value}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._typed(key, default, (int, float), "a number")
        if not 0 < value < math.inf:
            raise self.refuse(key, f"must be positive and finite, got {value}")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        return self._typed(key, default, (bool,), "true or false")

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        value = self._typed(key, default, (str,), "a string")
        if value not in choices:
            raise self.refuse(key, f"{value!r} is not supported (supported: {', '.join(choices)})")
        return value

    def require(self, key: str, *implemented: Any) -> None:
        """Refuses the key if it is set to a value that is not implemented."""
        if key in self and self.get(key) not in implemented:
            raise self.refuse(key, f"{self.get(key)!r} is not supported")

    def sequence(self, key: str) -> list[Any]:
        return self._typed(key, [], (list,), "a list")

    def token_ids(self, key: str) -> list[int]:
        """Reads a token id, or a list of them, as a list."""
        value = self.get(key, [])
        ids = value if isinstance(value, list) else [value]
        if not all(type(token) is int for token in ids):
            raise self.refuse(key, f"must be a token id or a list of them, got {value!r}")
        return ids

    def section(self, key: str) -> "Config":
        return Config(self.get(key, {}), f"{self.origin}: {key}")
