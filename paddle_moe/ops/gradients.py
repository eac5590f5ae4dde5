"""The ops that the backward passes are built from. Autograd calls them from C++."""

from paddle_moe.ops.native import call, paddle

__all__ = ["activation_backward", "grouped_outer", "transposed_matmul"]


def transposed_matmul(
    x: paddle.Tensor,
    weight: paddle.Tensor,
    offsets: paddle.Tensor,
    row_tokens: paddle.Tensor | None = None,
) -> paddle.Tensor:
    """`grouped_matmul` with `x @ weight[e]` in place of `x @ weight[e].T`, for a plain weight."""
    return call("transposed_matmul", x, weight, offsets, row_tokens)[0]


def grouped_outer(
    left: paddle.Tensor,
    right: paddle.Tensor,
    offsets: paddle.Tensor,
    left_tokens: paddle.Tensor | None = None,
    right_tokens: paddle.Tensor | None = None,
) -> paddle.Tensor:
    """Returns float32 `left.T @ right` over each expert's rows, gathered by `*_tokens`."""
    return call("grouped_outer", left, right, offsets, left_tokens, right_tokens)[0]


def activation_backward(
    sums: paddle.Tensor,
    y_gradient: paddle.Tensor,
    row_weights: paddle.Tensor | None = None,
    *,
    activation: str | None = None,
    gated: bool = False,
) -> tuple[paddle.Tensor, ...]:
    """For y = activation(sums) * row_weights, returns (d_sums, y, d_row_weights)."""
    return tuple(
        call("activation_backward", sums, y_gradient, row_weights, activation or "none", gated)
    )
