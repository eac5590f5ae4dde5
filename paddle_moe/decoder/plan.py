from collections.abc import Sequence
from typing import NamedTuple

from paddle_moe.ops.native import paddle


class StepPlan(NamedTuple):
    """One step's sequences, packed without padding. Made once, and read by every layer."""

    token_ids: paddle.Tensor
    positions: paddle.Tensor
    query_starts: paddle.Tensor
    lengths: paddle.Tensor
    """Of each sequence after this step, cached tokens included."""
    block_tables: paddle.Tensor
    logit_rows: paddle.Tensor | None
    """The rows that get logits, or None for all."""


# One tensor for each of the layer's `cache_heads`.
LayerCache = Sequence[paddle.Tensor]
