"""A mixture of experts: route, dispatch, grouped products and combine, apart or fused."""

from typing import NamedTuple

from paddle_moe.ops.native import call, paddle, without_gradient
from paddle_moe.ops.packing import Weight, split_weight


class Dispatch(NamedTuple):
    """Where each (token, choice) pair sits once the pairs are sorted into rows by expert."""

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
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Picks each token's experts from logits [tokens, experts]; returns (weights, expert_ids).

    Scores are the softmax or the sigmoid of the logits. `bias` is added for the choice only. With
    `groups`, only the `top_groups` best groups of experts take part, a group counting as the sum of
    its `group_top` best. Among equals the lower index wins.
    """
    kept_groups = groups if top_groups is None else top_groups
    bias = without_gradient(bias)
    weights, expert_ids = call(
        "route", logits, bias, top_k, scoring, renormalize, scale, groups, kept_groups, group_top
    )
    expert_ids.stop_gradient = True
    return weights, expert_ids


def dispatch(
    expert_ids: paddle.Tensor, num_experts: int, expert_map: paddle.Tensor | None = None
) -> Dispatch:
    """Sorts expert_ids [tokens, top_k] by expert. It builds row maps and copies no token.

    `expert_map` turns each id into one of the `num_experts` local experts, or -1 to skip it.
    """
    offsets, row_tokens, token_rows = call("dispatch", expert_ids, expert_map, num_experts)
    return Dispatch(offsets, row_tokens, token_rows)


def token_ranks(expert_ids: paddle.Tensor, expert_ranges: paddle.Tensor) -> paddle.Tensor:
    """[tokens, ranks]: r where rank r holds any of the token's experts, and else `ranks`.

    Rank r holds the experts from expert_ranges[r, 0] up to, but without, expert_ranges[r, 1].
    An id that is negative, or at or past the highest end, is refused.
    `dispatch` turns the result into one row for each token and rank, however many experts meet.
    """
    return call("token_ranks", expert_ids, expert_ranges)[0]


def tally(expert_ids: paddle.Tensor, counts: paddle.Tensor) -> None:
    """Adds to int64 counts [experts], in place, how often each id appears."""
    call("tally", expert_ids, counts)


def grouped_matmul(
    x: paddle.Tensor,
    weight: Weight,
    offsets: paddle.Tensor,
    row_tokens: paddle.Tensor | None = None,
    *,
    activation: str | None = None,
    gated: bool = False,
) -> paddle.Tensor:
    """`linear` with weight[e] on rows offsets[e] to offsets[e + 1]; later rows are zero.

    Row r reads x[row_tokens[r]], or x[r] without `row_tokens`.
    """
    data, layout = split_weight(weight)
    return call(
        "grouped_matmul", x, data, offsets, row_tokens, *layout, activation or "none", gated
    )[0]


def combine(
    rows: paddle.Tensor, weights: paddle.Tensor, token_rows: paddle.Tensor
) -> paddle.Tensor:
    """For each token, the sum over its choices of weights[t, k] * rows[token_rows[t, k]]."""
    return call("combine", rows, weights, token_rows)[0]


def fused_moe(
    x: paddle.Tensor,
    weights: paddle.Tensor,
    expert_ids: paddle.Tensor,
    gate_up: Weight,
    down: Weight,
    expert_map: paddle.Tensor | None = None,
    *,
    activation: str | None = "silu",
    gated: bool = True,
) -> paddle.Tensor:
    """Dispatch, both expert products and combine in one call. No token is dropped.

    x is [tokens, H]; gate_up [E, 2I, H], gate rows first ([E, I, H] if ungated); down [E, H, I].
    """
    gate_up_data, gate_up_layout = split_weight(gate_up)
    down_data, down_layout = split_weight(down)
    tensors = (x, weights, expert_ids, gate_up_data, down_data, expert_map)
    return call("fused_moe", *tensors, *gate_up_layout, *down_layout, activation or "none", gated)[
        0
    ]


def add_shared(
    routed: paddle.Tensor, shared: paddle.Tensor, gate: paddle.Tensor | None = None
) -> paddle.Tensor:
    """`routed + shared * sigmoid(gate)` for a gate [tokens, 1], and without one the plain sum."""
    return call("add_shared", routed, shared, gate)[0]
