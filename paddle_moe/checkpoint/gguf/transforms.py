"""Undoes changes that llama.cpp's converter makes to the tensors of several architectures."""

import re
from collections.abc import Callable

import numpy as np

from paddle_moe.checkpoint.stored import StoredTensor
from paddle_moe.config import Config

Tensors = dict[str, StoredTensor]
Transform = Callable[[Tensors, Config], Tensors]


def for_each(pattern: str, undo: Callable[[StoredTensor, Config], StoredTensor]) -> Transform:
    """Applies `undo` to the tensors in whose names the pattern is found."""

    def transform(tensors: Tensors, config: Config) -> Tensors:
        found = filter(re.compile(pattern).search, tensors)
        return tensors | {name: undo(tensors[name], config) for name in found}

    return transform


def _deinterleaved(tensor: StoredTensor, config: Config) -> StoredTensor:
    """llama.cpp interleaves the two halves of each query and key head."""
    rows, head_dim = tensor.shape[0], config.count("head_dim")
    if rows % head_dim or head_dim % 2 or len(tensor.shape) > 2:
        return tensor  # the loader refuses its shape
    return tensor.select(np.arange(rows).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel())


DEINTERLEAVE_HEADS = for_each(r"\.attn_[qk]\.", _deinterleaved)
