"""The tensors of a pytorch_model.bin: a zip file with a pickle, and a member for each storage.

None of the functions that the pickle names is called. Stand-ins record their arguments, and the
storages are read in pieces, as safetensors are.
"""

import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from dataclasses import replace
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from paddle_moe.checkpoint.stored import StoredTensor, tensor_in_file
from paddle_moe.config import CheckpointError

_FLOAT_TYPES = {"Float": "float32", "Half": "float16", "BFloat16": "bfloat16"}
# The pickle holds only names and shapes: about 150 bytes for each tensor.
_MAX_PICKLE_BYTES = 64 << 20
# A zip member's local header, which ends with the lengths of two fields that come before its data.
_LOCAL_HEADER = struct.Struct("<26xHH")


class _View(NamedTuple):
    kind: str
    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Each stand-in is a new function, because a pickle can set attributes on what it gets.
        if module == "torch" and name.endswith("Storage"):
            return name.removesuffix("Storage")
        if module == "torch._utils" and name == "_rebuild_tensor_v2":
            return lambda storage, offset, shape, strides, *_: _View(
                storage[0], storage[1], offset, shape, strides
            )
        if module == "torch._utils" and name == "_rebuild_parameter":
            return lambda view, *_: view
        if module == "collections" and name == "OrderedDict":
            return lambda: OrderedDict()
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and may hold only tensors")

    def persistent_load(self, pid: Any) -> tuple[str, str]:
        _, kind, storage, *_ = pid
        return kind, storage


def _is_row_major(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    axes = enumerate(zip(shape, strides, strict=True))
    return all(size == 1 or step == math.prod(shape[axis + 1 :]) for axis, (size, step) in axes)


def _tensor(
    name: str, path: Path, file: BufferedReader, view: _View, member: zipfile.ZipInfo
) -> StoredTensor:
    if view.kind not in _FLOAT_TYPES:
        raise ValueError(f"{name} is {view.kind}; only float32, float16 and bfloat16 are supported")
    if member.compress_type != zipfile.ZIP_STORED:
        raise ValueError("it has been compressed since PyTorch wrote it")
    dtype, shape = _FLOAT_TYPES[view.kind], view.shape
    if not all(type(number) is int and number >= 0 for number in (view.offset, *shape)):
        raise ValueError(f"{name} has a damaged shape")
    element_bytes = np.dtype(dtype).itemsize
    if (view.offset + math.prod(shape)) * element_bytes > member.file_size:
        raise ValueError(f"{name} is larger than its storage")
    file.seek(member.header_offset)
    header = _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
    start = member.header_offset + header + view.offset * element_bytes
    if _is_row_major(shape, view.strides):
        return tensor_in_file(name, path, file, start, shape, dtype)
    if len(shape) == 2 and _is_row_major(shape[::-1], view.strides[::-1]):
        return tensor_in_file(name, path, file, start, shape[::-1], dtype).transpose()
    raise ValueError(f"{name} is a view with gaps; save it after .contiguous()")


def list_tensors(path: Path, file: BufferedReader) -> list[StoredTensor]:
    try:
        if not zipfile.is_zipfile(file):
            raise ValueError("it is cut short, or not in the zip format of PyTorch 1.6 and later")
        with zipfile.ZipFile(file) as archive:
            members = {each.filename.partition("/")[2]: each for each in archive.infolist()}
            if "byteorder" in members and archive.open(members["byteorder"]).read(6) != b"little":
                raise ValueError("it is big-endian")
            if members["data.pkl"].file_size > _MAX_PICKLE_BYTES:
                raise ValueError(f"its pickle is larger than {_MAX_PICKLE_BYTES} bytes")
            views = _Unpickler(archive.open(members["data.pkl"])).load()
        if not isinstance(views, dict):
            raise ValueError("it is not a dictionary of tensors")
        tensors: list[StoredTensor] = []
        by_view: dict[_View, StoredTensor] = {}
        for name, view in dict.items(views):
            if not isinstance(name, str) or not isinstance(view, _View):
                raise ValueError(f"its entry {name!r} is not a tensor")
            if view not in by_view:
                by_view[view] = _tensor(name, path, file, view, members[f"data/{view.storage}"])
            tensors.append(replace(by_view[view], name=name))
        return tensors
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise CheckpointError(
            f"{path} cannot be loaded: {str(error) or type(error).__name__}"
        ) from None
