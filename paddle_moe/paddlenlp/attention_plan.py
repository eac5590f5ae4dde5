"""What the attention layers of one forward pass share: the padding and the RoPE rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from paddle_moe import ops
from paddle_moe.ops.native import paddle


def real_keys(mask: paddle.Tensor | None, batch: int, queries: int, keys: int) -> np.ndarray | None:
    """[batch, keys], true where there is no padding; None unless the mask is causal with padding.

    As in PaddleNLP, any value but zero lets a query see a key.
    """
    if mask is None:
        return np.ones((batch, keys), bool)
    shape = tuple(mask.shape)
    if shape not in ((batch, keys), (batch, queries, keys), (batch, 1, queries, keys)):
        return None
    visible = mask.astype("bool").numpy().reshape(batch, -1, keys)
    real = visible[:, -1]
    if len(shape) > 2:
        causal = np.tri(queries, keys, keys - queries, bool)
        if not np.array_equal(visible, causal & real[:, None]):
            return None
    return real


class Padding(NamedTuple):
    lengths: paddle.Tensor | None = None
    """Each sequence's real keys, or None if there is no padding."""
    trailing_queries: paddle.Tensor | None = None
    """With padding on the right, [batch, the last few queries, 1, 1]: true for a padded one."""

    @classmethod
    def of(cls, real: np.ndarray, queries: int, place: paddle.base.core.Place) -> "Padding | None":
        """None if a sequence has no real key, or the padding is not all on one side."""
        if real.all():
            return cls()
        counts = real.sum(-1)
        if not counts.all():
            return None
        lengths = paddle.to_tensor(counts, place=place)
        leading = np.arange(real.shape[1]) < counts[:, None]
        if np.array_equal(real, leading[:, ::-1]):
            return cls(lengths)
        if np.array_equal(real, leading):
            padded = ~real[:, max(counts.min(), real.shape[1] - queries) :, None, None]
            return cls(lengths, paddle.to_tensor(padded, place=place))
        return None

    def attend(self, q: paddle.Tensor, k: paddle.Tensor, v: paddle.Tensor) -> paddle.Tensor:
        if self.trailing_queries is None:
            return ops.attention(q, k, v, lengths=self.lengths, padding_side="left")
        # In PaddleNLP a query in the padding on the right sees every real key, and `generate` reads
        # the last one's logits.
        out = ops.attention(q, k, v)
        last = -self.trailing_queries.shape[1]
        padded = ops.attention(q[:, last:], k, v, causal=False, lengths=self.lengths)
        out[:, last:] = paddle.where(self.trailing_queries, padded, out[:, last:])
        return out


Rotation = Callable[[paddle.Tensor], paddle.Tensor]


def rotation_at(positions: paddle.Tensor, cosines: paddle.Tensor, sines: paddle.Tensor) -> Rotation:
    """RoPE for [batch, tokens, heads, width], from PaddleNLP's tables [1, positions, 1, width]."""
    width = cosines.shape[-1]
    cosines = cosines[0][positions]
    first, second = sines[0][positions].chunk(2, axis=-1)
    signed_sines = paddle.concat([-first, second], axis=-1)

    def rotate(heads: paddle.Tensor) -> paddle.Tensor:
        return heads * cosines + paddle.roll(heads, width // 2, -1) * signed_sines

    if positions.shape[1] > 1:
        return rotate
    # For one token, a product with the rotation's matrix is one small op instead of four.
    matrix = rotate(paddle.eye(width).astype(cosines.dtype))
    return lambda heads: paddle.matmul(heads, matrix)


class AttentionPlan(NamedTuple):
    padding: Padding
    rotate: Rotation
    frees_past: bool

    def attached_to(self, positions: paddle.Tensor) -> paddle.Tensor:
        """Positions are the one argument that PaddleNLP hands to each layer untouched."""
        carrier = positions.detach()
        carrier.attention_plan = self
        return carrier

    @staticmethod
    def carried_by(positions: paddle.Tensor | None) -> "AttentionPlan | None":
        return getattr(positions, "attention_plan", None)
