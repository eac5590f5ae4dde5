"""A mixture of experts: route, dispatch, grouped GEMMs and combine, separate or fused."""

from typing import NamedTuple

from paddle_moe.ops.native import call, paddle, without_gradient
from paddle_moe.ops.packing import Weight, weight_arguments

__all__ = [
    "Dispatch",
    "add_shared",
    "combine",
    "dispatch",
    "fused_moe",
    "grouped_matmul",
    "route",
    "tally",
    "token_ranks",
]


class Dispatch(NamedTuple):
    """Where each (token, expert) pair sits once the pairs are sorted into rows by expert."""

    offsets: paddle.Tensor
    """[experts + 1]: expert e owns rows offsets[e] to offsets[e + 1]."""
    row_tokens: paddle.Tensor
    """[tokens * top_k]: each row's token, and -1 past the last offset."""
    token_rows: paddle.Tensor
    """[tokens, top_k]: each pair's row, and -1 where `expert_map` gave -1."""


def route(
    logits: paddle.Tensor,
    top_k: int,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: paddle.Tensor | None = None,
    scale: float = 1.0,
    *,
    groups: int = 1,
    top_groups: int | None = None,
    group_top: int = 1,
    expert_scales: paddle.Tensor | None = None,
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Picks each token's experts from logits [tokens, experts]; returns (weights, expert_ids).

    Scores are the softmax or the sigmoid of the logits. `bias` affects which experts win, but not
    their weights. With `groups`, experts come only from the `top_groups` best groups, where a
    group's score is the sum of its `group_top` best scores. Ties go to the lower index.
    `expert_scales` [experts] multiplies the weights after they are renormalised.
    """
    kept_groups = groups if top_groups is None else top_groups
    tensors = logits, without_gradient(bias), without_gradient(expert_scales)
    weights, expert_ids = call(
        "route", *tensors, top_k, scoring, renormalize, scale, groups, kept_groups, group_top
    )
    expert_ids.stop_gradient = True
    return weights, expert_ids


def dispatch(
    expert_ids: paddle.Tensor, num_experts: int, expert_map: paddle.Tensor | None = None
) -> Dispatch:
    """Sorts expert_ids [tokens, top_k] by expert. It builds row maps and copies no token.

    `expert_map` turns each id into one of the `num_experts` local experts, or -1 to skip it.
    """
    return Dispatch(*call("dispatch", expert_ids, expert_map, num_experts))


def token_ranks(expert_ids: paddle.Tensor, expert_ranges: paddle.Tensor) -> paddle.Tensor:
    """Returns [tokens, ranks]: r where rank r holds any of the token's experts, else `ranks`.

    Rank r holds the experts in [expert_ranges[r, 0], expert_ranges[r, 1]). An id that is negative,
    or at or past the highest end, is refused. Given the result, `dispatch` makes one row for each
    token and rank, however many of the token's experts that rank holds.
    """
    return call("token_ranks", expert_ids, expert_ranges)[0]


def tally(expert_ids: paddle.Tensor, counts: paddle.Tensor) -> None:
    """Adds the number of times that each id occurs to int64 counts [experts], in place."""
    call("tally", expert_ids, counts)


def grouped_matmul(
    x: paddle.Tensor,
    weight: Weight,
    offsets: paddle.Tensor,
    row_tokens: paddle.Tensor | None = None,
    *,
    bias: paddle.Tensor | None = None,
    activation: str | None = None,
    gated: bool = False,
    swiglu_alpha: float = 1.702,
    swiglu_limit: float = 7.0,
) -> paddle.Tensor:
    """`linear` with expert e's weight and bias on rows offsets[e] to offsets[e + 1].

    Later rows are zero. Row r reads x[row_tokens[r]], or x[r] without `row_tokens`. The activation
    is as in `fused_moe`.
    """
    tensors = (x, *weight_arguments(weight), offsets, row_tokens, bias)
    options = activation or "none", gated, swiglu_alpha, swiglu_limit
    return call("grouped_matmul", *tensors, *options)[0]


def combine(
    rows: paddle.Tensor, weights: paddle.Tensor, token_rows: paddle.Tensor
) -> paddle.Tensor:
    """For each token t, sums over its experts k: weights[t, k] * rows[token_rows[t, k]]."""
    return call("combine", rows, weights, token_rows)[0]


def fused_moe(
    x: paddle.Tensor,
    weights: paddle.Tensor,
    expert_ids: paddle.Tensor,
    gate_up: Weight,
    down: Weight,
    expert_map: paddle.Tensor | None = None,
    *,
    gate_up_bias: paddle.Tensor | None = None,
    down_bias: paddle.Tensor | None = None,
    activation: str | None = "silu",
    gated: bool = True,
    swiglu_alpha: float = 1.702,
    swiglu_limit: float = 7.0,
) -> paddle.Tensor:
    """Runs dispatch, both expert GEMMs and combine in one call. No token is dropped.

    x is [tokens, H]; gate_up [E, 2I, H], gate rows first ([E, I, H] if ungated); down [E, H, I].
    A bias is [E, its weight's outputs]. Besides those of `linear`, the activation may be gpt-oss's
    `clamped_swiglu`: (up + 1) * gate * sigmoid(swiglu_alpha * gate), after gate has been capped at
    `swiglu_limit` and up clamped to plus or minus that.
    """
    experts = (*weight_arguments(gate_up), *weight_arguments(down), expert_map)
    options = gate_up_bias, down_bias, activation or "none", gated, swiglu_alpha, swiglu_limit
    return call("fused_moe", x, weights, expert_ids, *experts, *options)[0]


def add_shared(
    routed: paddle.Tensor, shared: paddle.Tensor, gate: paddle.Tensor | None = None
) -> paddle.Tensor:
    """`routed + shared * sigmoid(gate)` for a gate [tokens, 1], or the plain sum without one."""
    return call("add_shared", routed, shared, gate)[0]
