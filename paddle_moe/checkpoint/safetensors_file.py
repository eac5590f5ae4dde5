"""The tensors of a safetensors file."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from io import BufferedReader
from pathlib import Path

from safetensors import SafetensorError, safe_open

from paddle_moe.checkpoint.stored import StoredTensor, tensor_in_file
from paddle_moe.config import CheckpointError

_TYPES = {
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "uint8",  # most tools store these exponents as U8
    "I64": "int64",
    "I32": "int32",
    "I8": "int8",
    "U8": "uint8",
}
_PADDLE_TYPES = _TYPES | {"U16": "bfloat16"}
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000


def _header_bytes(file: BufferedReader) -> int:
    return int.from_bytes(file.read(_LENGTH_BYTES), "little")


def _unknown_type(name: str, dtype: str) -> str:
    return f"{name} is {dtype}; supported are {', '.join(_TYPES)}"


def _faulty_tensor(file: BufferedReader) -> str | None:
    """What is wrong with the first tensor at fault, which the library's errors do not name."""
    length = _header_bytes(file)
    stored = os.fstat(file.fileno()).st_size - _LENGTH_BYTES - length
    if stored < 0 or length > _MAX_HEADER_BYTES:
        return None
    with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in _PADDLE_TYPES:
                return _unknown_type(name, entry["dtype"])
            if entry["data_offsets"][1] > stored:
                return f"it is cut short in {name}"
    return None


def list_tensors(path: Path, file: BufferedReader) -> Iterator[StoredTensor]:
    """The library only validates the file and lists its tensors. The data is read here, because
    the library reads a whole tensor to return any slice of it."""
    try:
        with safe_open(path, framework="numpy", backend="pread") as header:
            entries = {name: header.get_slice(name) for name in header.offset_keys()}
            from_paddle = (header.metadata() or {}).get("format") in ("np", "pd")
    except (SafetensorError, OSError) as error:
        reason = _faulty_tensor(file) or error
        raise CheckpointError(f"{path} is damaged or unreadable: {reason}") from None
    types = _PADDLE_TYPES if from_paddle else _TYPES
    # The format puts the tensors end to end, straight after the header and its length.
    offset = _LENGTH_BYTES + _header_bytes(file)
    for name, entry in entries.items():
        if entry.get_dtype() not in types:
            raise CheckpointError(f"{path}: {_unknown_type(name, entry.get_dtype())}")
        shape, dtype = tuple(entry.get_shape()), types[entry.get_dtype()]
        tensor = tensor_in_file(name, path, file, offset, shape, dtype)
        offset += tensor.nbytes
        yield tensor
