"""The ops of a dense layer."""

from typing import overload

from paddle_moe.ops.native import call, paddle
from paddle_moe.ops.packing import Weight, weight_arguments

__all__ = [
    "embedding",
    "head_linear",
    "layer_norm",
    "linear",
    "multiply",
    "qk_norm",
    "rms_norm",
    "soft_cap",
]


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
    options = activation or "none", gated, float32_output
    return call("linear", x, *weight_arguments(weight), bias, *options)[0]


def head_linear(x: paddle.Tensor, weight: Weight) -> paddle.Tensor:
    """One matmul per head, of x [tokens, heads * inputs] and weight [heads, outputs, inputs]."""
    return call("head_linear", x, *weight_arguments(weight))[0]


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
    sum_scale: float = ...,
) -> tuple[paddle.Tensor, paddle.Tensor]: ...
def rms_norm(
    x: paddle.Tensor,
    weight: paddle.Tensor,
    epsilon: float = 1e-6,
    *,
    residual: paddle.Tensor | None = None,
    x_scale: float = 1.0,
    sum_scale: float = 1.0,
) -> paddle.Tensor | tuple[paddle.Tensor, paddle.Tensor]:
    """Normalises the last axis of x by its root mean square and multiplies by `weight`.

    With a `residual`, it normalises `(residual + x * x_scale) * sum_scale`, and returns
    (normalised, that sum).
    """
    outputs = call("rms_norm", x, weight, residual, epsilon, x_scale, sum_scale)
    return outputs[0] if residual is None else (outputs[0], outputs[1])


def layer_norm(
    x: paddle.Tensor, weight: paddle.Tensor, bias: paddle.Tensor, epsilon: float = 1e-6
) -> paddle.Tensor:
    """Gives the last axis of x mean 0 and variance 1, then applies `weight` and `bias`."""
    return call("layer_norm", x, weight, bias, epsilon)[0]


def qk_norm(
    qkv: paddle.Tensor,
    q_weight: paddle.Tensor,
    k_weight: paddle.Tensor,
    heads: int,
    kv_heads: int,
    epsilon: float = 1e-6,
    *,
    v_weight: paddle.Tensor | None = None,
) -> paddle.Tensor:
    """`rms_norm` of each query head and key head of qkv [tokens, queries | keys | values].

    Each weight's length is its head_dim, so `heads=1` normalises all the queries together. With
    `v_weight` the value heads are normalised too. `kv_heads` may be 0.
    """
    return call("qk_norm", qkv, q_weight, k_weight, v_weight, heads, kv_heads, epsilon)[0]


def multiply(
    x: paddle.Tensor, factors: paddle.Tensor, first_column: int = 0, *, sigmoid: bool = False
) -> paddle.Tensor:
    """x [rows, width] times as many columns of `factors` [rows, any], from `first_column` on.

    With `sigmoid`, it is multiplied by their sigmoid, as by a gate.
    """
    return call("multiply", x, factors, first_column, sigmoid)[0]


def soft_cap(x: paddle.Tensor, cap: float) -> paddle.Tensor:
    """`cap * tanh(x / cap)`. An infinity becomes NaN, so that an overflow still shows."""
    return call("soft_cap", x, cap)[0]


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

    The table may be a vocabulary shard that starts at `first_id`. `vocabulary` is then the size of
    the whole vocabulary, and ids in other shards give zeros.
    """
    options = scale, dtype, first_id, vocabulary or 0
    return call("embedding", ids, *weight_arguments(table), *options)[0]
