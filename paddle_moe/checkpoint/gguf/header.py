"""The header of a GGUF file: its metadata, and where its tensors are."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGUFValueType

from paddle_moe.checkpoint.gguf.parts import part_names
from paddle_moe.config import CheckpointError, Config

_START = struct.Struct("<4sIQQ")
_LENGTH = struct.Struct("<Q")
# These bound the time and memory that a damaged header can take. Real ones are under 20 MB.
_MAX_HEADER_BYTES = 64 << 20
_MAX_ENTRIES = 1 << 16
_MAX_VALUES = 1 << 22


class TensorEntry(NamedTuple):
    name: str
    path: Path
    shape: tuple[int, ...]
    """In NumPy's order, which is the reverse of the file's."""
    type_id: int
    offset: int


@dataclass(frozen=True)
class Header:
    metadata: Config
    tensors: dict[str, TensorEntry]


def _scalar(value: np.generic) -> Any:
    """A float32 becomes the shortest decimal that rounds to it, as in the original config.json."""
    return float(str(value)) if isinstance(value, np.float32) else value.item()


class _HeaderReader(gguf.GGUFReader):
    """The library's reader, but it checks bounds, reads an array at once instead of making several
    objects for each element, and leaves the tensors' data alone."""

    def __init__(self, path: Path) -> None:
        self._path, self._value_count = path, 0
        self._values: list[Any] = []
        self.entries: list[TensorEntry] = []
        super().__init__(path)

    @property
    def metadata(self) -> dict[str, Any]:
        keys = list(self.fields)[len(self.fields) - len(self._values) :]
        return dict(zip(keys, self._values, strict=True))

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        end = offset + np.dtype(dtype).itemsize * int(count)
        if end > min(len(self.data), _MAX_HEADER_BYTES):
            raise ValueError("it is cut short, or has a wrong length")
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _strings(self, offset: int, count: int) -> tuple[list[str], int]:
        data, read_length, texts = self.data.data[:_MAX_HEADER_BYTES], _LENGTH.unpack_from, []
        for _ in range(count):
            start = offset + _LENGTH.size
            offset = start + read_length(data, offset)[0]
            texts.append(str(data[start:offset], "utf-8", "replace"))
        return texts, offset

    def _array(self, offset: int, kind: GGUFValueType, count: int) -> tuple[Any, int]:
        """The elements, and the offset after them."""
        self._value_count += count
        if kind == GGUFValueType.ARRAY or self._value_count > _MAX_VALUES:
            raise ValueError("it has an array that is nested or too long")
        if kind == GGUFValueType.STRING:
            return self._strings(offset, count)
        numbers = self._get(offset, self.gguf_scalar_to_np[kind], count)
        return numbers, offset + numbers.nbytes

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        kind = GGUFValueType(int(raw_type))
        if kind == GGUFValueType.ARRAY:
            element, count = struct.unpack("<IQ", self._get(orig_offs, np.uint8, 12))
            elements, end = self._array(orig_offs + 12, GGUFValueType(element), count)
            self._values.append(elements if isinstance(elements, list) else elements.tolist())
        else:
            elements, end = self._array(orig_offs, kind, 1)
            self._values.append(elements[0] if isinstance(elements, list) else _scalar(elements[0]))
        return end - orig_offs, [elements], [0], [kind]

    def _build_fields(self, offs: int, count: int) -> int:
        end = super()._build_fields(offs, count)
        # The library does arithmetic with this value, which as a uint32 could overflow.
        if alignment := self.fields.get("general.alignment"):
            alignment.parts[-1] = [self.metadata["general.alignment"]]  # type: ignore[call-overload]
        return end

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        for field in fields:
            *_, sizes, type_id, offset = field.parts
            if not 1 <= len(sizes) <= 4 or not sizes.all():
                raise ValueError(f"{field.name} has an impossible shape")
            shape, start = tuple(sizes[::-1].tolist()), start_offs + offset.item()
            self.entries.append(TensorEntry(field.name, self._path, shape, type_id.item(), start))


def _read_part(path: Path) -> tuple[Config, list[TensorEntry]]:
    try:
        with path.open("rb") as file:
            magic, version, *counts = _START.unpack(file.read(_START.size).ljust(_START.size))
        if magic != b"GGUF":
            raise ValueError("it does not start with the letters GGUF")
        if version not in (2, 3):
            raise ValueError(f"its version is {version}; supported are 2 and 3, little-endian")
        if max(counts) > _MAX_ENTRIES:
            raise ValueError(f"it claims to have {max(counts)} entries")
        reader = _HeaderReader(path)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    except (struct.error, OverflowError):
        raise CheckpointError(f"{path} has a damaged GGUF header: it is cut short") from None
    except (ValueError, KeyError) as error:
        raise CheckpointError(f"{path} has a damaged GGUF header: {error}") from None
    return Config(reader.metadata, str(path)), reader.entries


def read_header(path: Path) -> Header:
    """The header of the whole model, given any of its parts. The first part has the metadata."""
    parts = [_read_part(path.with_name(name)) for name in part_names(path.name)]
    tensors: dict[str, TensorEntry] = {}
    for index, (metadata, entries) in enumerate(parts):
        number, count = metadata.count("split.no", 0, minimum=0), metadata.get("split.count") or 1
        if (number, count) != (index, len(parts)):
            raise CheckpointError(
                f"{metadata.origin} is part {number + 1} of {count}, but its name does not say so; "
                "parts are named like model-00001-of-00002.gguf"
            )
        for entry in entries:
            if tensors.setdefault(entry.name, entry) is not entry:
                raise CheckpointError(f"{entry.path}: {entry.name} is stored twice")
    metadata = parts[0][0]
    if (count := metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise metadata.refuse("split.tensors.count", f"is {count}, but there are {len(tensors)}")
    return Header(metadata, tensors)
