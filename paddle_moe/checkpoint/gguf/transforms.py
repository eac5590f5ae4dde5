"""Undoes changes that llama.cpp's converter makes to the tensors of several architectures."""

import re
from collections.abc import Callable

import numpy as np

from paddle_moe.checkpoint.stored import StoredTensor, as_matrix
from paddle_moe.config import Config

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


def _deinterleaved(tensor: StoredTensor, config: Config) -> StoredTensor:
    """llama.cpp interleaves the two halves of each query and key head."""
    rows, head_dim = tensor.shape[0], config.count("head_dim")
    if rows % head_dim or head_dim % 2 or len(tensor.shape) > 2:
        return tensor  # the loader refuses its shape
    return tensor.select(np.arange(rows).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel())


DEINTERLEAVE_HEADS = for_each(r"\.attn_[qk]\.", _deinterleaved)
