"""Undoes changes that llama.cpp's converter makes to the tensors of several architectures."""

import math
import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from paddle_moe.checkpoint.stored import StoredTensor, as_matrix, quantized_tensor
from paddle_moe.config import CheckpointError, Config
from paddle_moe.ops.quantized_rows import QuantizedRows

Tensors = dict[str, StoredTensor]
Transform = Callable[[Tensors, Config], Tensors]


def for_each(pattern: str, undo: Callable[[StoredTensor, Config], StoredTensor]) -> Transform:
    """Applies `undo` to the tensors in whose names the pattern is found."""

    def transform(tensors: Tensors, config: Config) -> Tensors:
        found = filter(re.compile(pattern).search, tensors)
        return tensors | {name: undo(tensors[name], config) for name in found}

    return transform


def computed(tensor: StoredTensor, function: Callable[[np.ndarray], np.ndarray]) -> StoredTensor:
    """A function of each of a small tensor's values, in float32."""

    def read_block(rows: range, columns: range) -> np.ndarray:
        values = function(tensor.read().astype(np.float32)).reshape(as_matrix(tensor.shape))
        return values[rows.start : rows.stop, columns.start : columns.stop]

    return StoredTensor(tensor.name, tensor.path, tensor.shape, "float32", read_block)


def less_one(tensor: StoredTensor, _: Config) -> StoredTensor:
    """For a norm that multiplies by 1 + w, the file has that sum. Adding 1 again gives its bits."""
    return computed(tensor, lambda values: values - 1)


def with_columns(tensor: StoredTensor, order: np.ndarray) -> StoredTensor:
    """A whole matrix with its columns reordered. Each quantised one keeps its group's scales."""
    name, path, every = tensor.name, tensor.path, range(len(order))

    def read_floats(rows: range, columns: range) -> np.ndarray:
        return tensor.read_block(rows, every).take(order[columns.start : columns.stop], axis=1)

    def read_codes(rows: range) -> QuantizedRows:
        block = tensor.read_block(rows, every)
        return replace(block, codes=block.codes.take(order, axis=1))

    if not tensor.encoding:
        return replace(tensor, read_block=read_floats)
    groups = tensor.column_groups()[order]
    return quantized_tensor(name, path, tensor.shape, tensor.encoding, read_codes, lambda: groups)


def _as_vector(tensor: StoredTensor, _: Config) -> StoredTensor:
    def read_block(rows: range, _: range) -> np.ndarray:
        return tensor.read().astype(np.float32).reshape(-1, 1)[rows.start : rows.stop]

    return StoredTensor(tensor.name, tensor.path, (math.prod(tensor.shape),), "float32", read_block)


def _decay_logarithm(tensor: StoredTensor, _: Config) -> StoredTensor:
    """The file has -exp(A_log)."""

    def logarithm(rates: np.ndarray) -> np.ndarray:
        if not (rates <= 0).all():
            raise CheckpointError(f"{tensor.path}: {tensor.name} must be negative")
        return np.log(np.maximum(-rates, np.finfo(np.float32).tiny), dtype=float).astype(np.float32)

    return computed(tensor, logarithm)


def _as_depthwise_kernel(tensor: StoredTensor, _: Config) -> StoredTensor:
    return replace(tensor, shape=(*tensor.shape[:-1], 1, tensor.shape[-1]))


def _deinterleaved(tensor: StoredTensor, config: Config) -> StoredTensor:
    """llama.cpp interleaves the two halves of each query and key head."""
    rows, head_dim = tensor.shape[0], config.count("head_dim")
    if rows % head_dim or head_dim % 2 or len(tensor.shape) > 2:
        return tensor  # the loader refuses its shape
    return tensor.select(np.arange(rows).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel())


DEINTERLEAVE_HEADS = for_each(r"\.attn_[qk]\.", _deinterleaved)
RECURRENT_TRANSFORMS = (
    for_each(r"\.ssm_(a|d|norm\.weight)$", _as_vector),
    for_each(r"\.ssm_a$", _decay_logarithm),
    for_each(r"\.ssm_conv1d\.weight$", _as_depthwise_kernel),
)
