"""The tensors of a safetensors file."""

from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path

from safetensors import SafetensorError, safe_open

from paddle_moe.checkpoint.stored import StoredTensor, tensor_in_file
from paddle_moe.config import CheckpointError

_FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn"}


def list_tensors(path: Path, file: BufferedReader) -> Iterator[StoredTensor]:
    """The library only validates the file and lists its tensors. The data is read here, because
    the library reads a whole tensor to return any slice of it."""
    try:
        with safe_open(path, framework="numpy", backend="pread") as header:
            entries = {name: header.get_slice(name) for name in header.offset_keys()}
            from_paddle = (header.metadata() or {}).get("format") in ("np", "pd")
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is damaged or unreadable: {error}") from None
    types = _FLOAT_TYPES | ({"U16": "bfloat16"} if from_paddle else {})
    # The format puts the tensors end to end, straight after the header and its length.
    offset = 8 + int.from_bytes(file.read(8), "little")
    for name, entry in entries.items():
        if entry.get_dtype() not in types:
            raise CheckpointError(
                f"{path}: {name} is {entry.get_dtype()}; supported are {', '.join(_FLOAT_TYPES)}"
            )
        shape, dtype = tuple(entry.get_shape()), types[entry.get_dtype()]
        tensor = tensor_in_file(name, path, file, offset, shape, dtype)
        offset += tensor.nbytes
        yield tensor
