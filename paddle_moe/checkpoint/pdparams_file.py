"""The tensors of a .pdparams file, which is a pickle of NumPy arrays.

None of the functions that the file names is called, NumPy's included: stand-ins record their
arguments, and the arrays are made from those once they have been checked.
"""

import pickle
from collections import OrderedDict
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np

from paddle_moe import host
from paddle_moe.checkpoint.stored import StoredTensor, as_matrix
from paddle_moe.config import CheckpointError

_PARAMETER_NAMES = "StructuredToParameterName@@"
# Paddle keeps bfloat16 as uint16.
_FLOAT_TYPES = {"f4": "float32", "f2": "float16", "u2": "bfloat16"}


class _Type:
    def __init__(self, code: str, *_: object) -> None:
        self.code, self.byte_order = code, "<"

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]


class _Array:
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, self.shape, self.type, self.is_column_major, self.data = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Each stand-in is a new function, because a pickle can set attributes on what it gets.
        if name == "ndarray" and module == "numpy":
            return None
        if name == "dtype" and module == "numpy":
            return lambda *arguments: _Type(*arguments)
        if name == "_reconstruct" and module in ("numpy.core.multiarray", "numpy._core.multiarray"):
            return lambda *_: _Array()
        if name == "OrderedDict" and module == "collections":
            return lambda: OrderedDict()
        if name == "encode" and module == "_codecs":  # bytes, in protocol 2
            return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and may hold only arrays")


def _tensor(name: str, path: Path, array: Any) -> StoredTensor:
    if not isinstance(name, str) or not isinstance(array, _Array):
        raise ValueError(f"its entry {name!r} is not an array")
    if array.type.code not in _FLOAT_TYPES or array.type.byte_order != "<":
        kind = f"{array.type.byte_order}{array.type.code}"
        raise ValueError(f"{name} is {kind}; only float32, float16 and bfloat16 are supported")
    dtype = _FLOAT_TYPES[array.type.code]
    values = np.frombuffer(array.data, dtype)
    values = values.reshape(array.shape, order="F" if array.is_column_major else "C")
    matrix = values.reshape(as_matrix(values.shape))

    def read_block(rows: range, columns: range) -> np.ndarray:
        return matrix[rows.start : rows.stop, columns.start : columns.stop].copy()

    return StoredTensor(name, path, values.shape, dtype, read_block)


def list_tensors(path: Path, file: BufferedReader) -> list[StoredTensor]:
    host.require_memory(path.stat().st_size, host.available_memory(), f"reading {path}")
    try:
        entries = _Unpickler(file).load()
        if not isinstance(entries, dict):
            raise ValueError("it is not a dictionary of arrays")
        return [
            _tensor(name, path, array)
            for name, array in dict.items(entries)
            if name != _PARAMETER_NAMES
        ]
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise CheckpointError(
            f"{path} cannot be loaded: {str(error) or type(error).__name__}"
        ) from None
