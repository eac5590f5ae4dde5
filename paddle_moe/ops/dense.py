"""The ops of a dense layer."""

from typing import overload

from paddle_moe.ops.native import call, paddle
from paddle_moe.ops.packing import Weight, split_weight


def linear(
    x: paddle.Tensor,
    weight: Weight,
    bias: paddle.Tensor | None = None,
    *,
    activation: str | None = None,
    gated: bool = False,
    float32_output: bool = False,
) -> paddle.Tensor:
    """`activation(x @ weight.T + bias)` for x [..., inputs] and weight [outputs, inputs].

    `activation` is silu, gelu, gelu_tanh, relu or relu2. If `gated`, it applies to the first half
    of the outputs, which then multiplies the second half. `float32_output` keeps the sums of 16-bit
    inputs unrounded.
    """
    data, layout = split_weight(weight)
    op = "linear" if bias is None else "biased_linear"
    return call(op, x, data, bias, *layout, activation or "none", gated, float32_output)[0]


def head_linear(x: paddle.Tensor, weight: Weight) -> paddle.Tensor:
    """A product for each head: x [tokens, heads * inputs] with weight [heads, outputs, inputs]."""
    data, layout = split_weight(weight)
    return call("head_linear", x, data, *layout)[0]


@overload
def rms_norm(x: paddle.Tensor, weight: paddle.Tensor, epsilon: float = ...) -> paddle.Tensor: ...
@overload
def rms_norm(
    x: paddle.Tensor,
    weight: paddle.Tensor,
    epsilon: float = ...,
    *,
    residual: paddle.Tensor,
    x_scale: float = ...,
) -> tuple[paddle.Tensor, paddle.Tensor]: ...
def rms_norm(
    x: paddle.Tensor,
    weight: paddle.Tensor,
    epsilon: float = 1e-6,
    *,
    residual: paddle.Tensor | None = None,
    x_scale: float = 1.0,
) -> paddle.Tensor | tuple[paddle.Tensor, paddle.Tensor]:
    """Normalises the last axis of x by its root mean square and multiplies by `weight`.

    With a `residual`, it normalises `residual + x * x_scale`, and returns (normalised, that sum).
    """
    if residual is None:
        if x_scale != 1.0:
            raise ValueError("rms_norm: x_scale needs a residual")
        return call("rms_norm", x, weight, epsilon)[0]
    normalised, total = call("add_rms_norm", x, weight, residual, epsilon, x_scale)
    return normalised, total


def qk_norm(
    qkv: paddle.Tensor,
    q_weight: paddle.Tensor,
    k_weight: paddle.Tensor,
    heads: int,
    kv_heads: int,
    epsilon: float = 1e-6,
) -> paddle.Tensor:
    """`rms_norm` of each query head and key head of qkv [tokens, queries | keys | values].

    A head is as wide as its weight, so one head of each normalises all the queries together.
    """
    return call("qk_norm", qkv, q_weight, k_weight, heads, kv_heads, epsilon)[0]


def embedding(
    ids: paddle.Tensor,
    table: Weight,
    *,
    scale: float = 1.0,
    dtype: str = "float32",
    first_id: int = 0,
    vocabulary: int | None = None,
) -> paddle.Tensor:
    """`table[ids] * scale` for a table [rows, width] of floats, or packed in 8-bit integers.

    The table may be the shard from `first_id` on of a `vocabulary`, whose other ids give zeros.
    """
    data, layout = split_weight(table)
    if first_id == 0 and vocabulary is None:
        return call("embedding", ids, data, *layout, scale, dtype)[0]
    return call("embedding_shard", ids, data, *layout, scale, dtype, first_id, vocabulary or 0)[0]
