"""What the attention layers of one forward pass share: the padding and the RoPE function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from paddle_moe import ops
from paddle_moe.ops.native import paddle

# (batch, q_len, kv_len)
MaskShape = tuple[int, int, int]


def _real_keys(
    mask: paddle.Tensor | None, batch: int, q_len: int, kv_len: int
) -> np.ndarray | None:
    """A mask [batch, kv_len] of the keys that are not padding, or None unless `mask` is causal
    with padding. As in PaddleNLP, any value but zero lets a query see a key."""
    if mask is None:
        return np.ones((batch, kv_len), bool)
    shape = tuple(mask.shape)
    if shape not in ((batch, kv_len), (batch, q_len, kv_len), (batch, 1, q_len, kv_len)):
        return None
    visible = mask.astype("bool").numpy().reshape(batch, -1, kv_len)
    real = visible[:, -1]
    if len(shape) > 2:
        causal = np.tri(q_len, kv_len, kv_len - q_len, bool)
        if not np.array_equal(visible, causal & real[:, None]):
            return None
    return real


class Padding(NamedTuple):
    lengths: paddle.Tensor | None = None
    """The number of real keys in each sequence, or None if there is no padding."""
    trailing_queries: paddle.Tensor | None = None
    """With right padding, a mask [batch, n, 1, 1] of which of the last n queries are padding."""

    @classmethod
    def of(cls, mask: paddle.Tensor | None, shape: MaskShape, place: Any) -> "Padding | None":
        """Returns None unless the mask is causal, with padding on one side and no empty row."""
        if (real := _real_keys(mask, *shape)) is None:
            return None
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
            padded = ~real[:, max(counts.min(), shape[2] - shape[1]) :, None, None]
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


Rope = Callable[[paddle.Tensor], paddle.Tensor]


def rope_at(positions: paddle.Tensor, cosines: paddle.Tensor, sines: paddle.Tensor) -> Rope:
    """RoPE for [batch, tokens, heads, head_dim], from tables [1, positions, 1, head_dim]."""
    head_dim = cosines.shape[-1]
    cosines = cosines[0][positions]
    first, second = sines[0][positions].chunk(2, axis=-1)
    signed_sines = paddle.concat([-first, second], axis=-1)

    def rotate(heads: paddle.Tensor) -> paddle.Tensor:
        return heads * cosines + paddle.roll(heads, head_dim // 2, -1) * signed_sines

    if positions.shape[1] > 1:
        return rotate
    # For one token, a matmul with the rotation matrix is one small op instead of four.
    matrix = rotate(paddle.eye(head_dim).astype(cosines.dtype))
    return lambda heads: paddle.matmul(heads, matrix)


class AttentionPlan(NamedTuple):
    padding: Padding
    rotate: Rope
    frees_past: bool

    def attached_to(self, positions: paddle.Tensor) -> paddle.Tensor:
        """Positions are the one argument that PaddleNLP hands to each layer untouched."""
        carrier = positions.detach()
        carrier.attention_plan = self
        return carrier

    @staticmethod
    def carried_by(positions: paddle.Tensor | None) -> "AttentionPlan | None":
        return getattr(positions, "attention_plan", None)
