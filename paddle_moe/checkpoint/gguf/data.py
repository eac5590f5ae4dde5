"""Reads the values of a GGUF file's tensors, whatever their type."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from io import BufferedReader
from pathlib import Path

import gguf
import numpy as np

from paddle_moe.checkpoint.gguf.blocks import BLOCK_TYPES
from paddle_moe.checkpoint.gguf.header import TensorEntry
from paddle_moe.checkpoint.stored import StoredTensor, quantized_tensor, tensor_in_file
from paddle_moe.config import CheckpointError
from paddle_moe.ops.quantized_rows import QuantizedRows

FLOAT_TYPES = {
    gguf.GGMLQuantizationType.F32.value: "float32",
    gguf.GGMLQuantizationType.F16.value: "float16",
    gguf.GGMLQuantizationType.BF16.value: "bfloat16",
}


def _refuse(entry: TensorEntry, reason: str) -> CheckpointError:
    return CheckpointError(f"{entry.path}: {entry.name} {reason}")


def _type_of(entry: TensorEntry) -> gguf.GGMLQuantizationType:
    try:
        kind = gguf.GGMLQuantizationType(entry.type_id)
    except ValueError:
        raise _refuse(entry, f"has the unknown type {entry.type_id}") from None
    if kind not in FLOAT_TYPES and kind.name not in BLOCK_TYPES:
        try:
            gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
        except NotImplementedError:
            raise _refuse(entry, f"has the type {kind.name}, which is not supported") from None
    return kind


def _as_float32(
    entry: TensorEntry, kind: gguf.GGMLQuantizationType, raw: StoredTensor
) -> StoredTensor:
    def decode(rows: range) -> np.ndarray:
        with np.errstate(invalid="ignore", over="ignore"):
            values = gguf.dequantize(raw.read_block(rows, range(raw.shape[1])), kind)
        if not np.isfinite(values).all():
            raise _refuse(entry, "has a scale that is not finite")
        return values

    def read_block(rows: range, columns: range) -> np.ndarray:
        if len(entry.shape) == 1:
            return decode(range(1)).T[rows.start : rows.stop]
        return decode(rows)[:, columns.start : columns.stop]

    return StoredTensor(entry.name, entry.path, entry.shape, "float32", read_block)


def _tensor(entry: TensorEntry, file: BufferedReader) -> StoredTensor:
    kind, (name, path, shape, _, offset) = _type_of(entry), entry
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if shape[-1] % block_values:
        raise _refuse(entry, f"has {shape[-1]} columns, but {kind.name}'s block is {block_values}")
    row_count, row_bytes = math.prod(shape[:-1]), shape[-1] // block_values * block_bytes
    if offset + row_count * row_bytes > os.fstat(file.fileno()).st_size:
        raise _refuse(entry, "ends after the end of the file, which is truncated")
    if kind in FLOAT_TYPES:
        return tensor_in_file(name, path, file, offset, shape, FLOAT_TYPES[kind])
    raw = tensor_in_file(name, path, file, offset, (row_count, row_bytes), "uint8")
    if kind.name not in BLOCK_TYPES or len(shape) == 1:
        return _as_float32(entry, kind, raw)
    block_type = BLOCK_TYPES[kind.name]

    def read_rows(rows: range) -> QuantizedRows:
        return block_type.rows(raw.read_block(rows, range(row_bytes)))

    return quantized_tensor(name, path, shape, block_type.encoding, read_rows)


def _with_matrix_scale(tensor: StoredTensor, factors: StoredTensor | None) -> StoredTensor:
    """NVFP4 has one scale for a whole matrix, so a row is a single block."""
    assert tensor.encoding
    *stack, height, width = tensor.shape
    encoding = replace(tensor.encoding, groups_per_block=width // tensor.encoding.group)
    if factors:
        factors.expect_shape((math.prod(stack),))

    def read_rows(rows: range) -> QuantizedRows:
        block = tensor.read_block(rows, range(width))
        own = factors.read()[np.asarray(rows) // height, None] if factors else np.float32(1)
        return replace(block, encoding=encoding, scales=block.scales[:, :1] * own)

    return quantized_tensor(tensor.name, tensor.path, tensor.shape, encoding, read_rows)


def _join_nvfp4_scales(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The matrix's scale is a tensor of its own. Another, for 4-bit activations, is not needed."""
    joined = dict(tensors)
    for name, tensor in tensors.items():
        if tensor.encoding == BLOCK_TYPES["NVFP4"].encoding:
            owner = name.removesuffix(".weight")
            joined.pop(f"{owner}.input_scale", None)
            joined[name] = _with_matrix_scale(tensor, joined.pop(f"{owner}.scale", None))
    return joined


@contextmanager
def open_entries(entries: list[TensorEntry]) -> Iterator[dict[str, StoredTensor]]:
    """The tensors under the file's own names."""
    with ExitStack() as stack:
        paths = {entry.path for entry in entries}
        files: dict[Path, BufferedReader] = {p: stack.enter_context(p.open("rb")) for p in paths}
        tensors = {entry.name: _tensor(entry, files[entry.path]) for entry in entries}
        yield _join_nvfp4_scales(tensors)
