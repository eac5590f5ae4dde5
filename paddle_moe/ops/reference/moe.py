"""References and cases for the ops of a mixture-of-experts layer and its backward pass."""

import itertools

import numpy as np

from paddle_moe.ops.reference.cases import Check, Typed, case
from paddle_moe.ops.reference.dense import linear
from paddle_moe.ops.reference.numerics import (
    ACTIVATIONS,
    Array,
    argsort_descending,
    as_float64,
    sigmoid,
    softmax,
)


def route(
    logits: Array,
    top_k: int,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Array | None = None,
    scale: float = 1.0,
    *,
    groups: int = 1,
    top_groups: int | None = None,
    group_top: int = 1,
    expert_scales: Array | None = None,
) -> tuple[Array, Array]:
    scores = softmax(as_float64(logits)) if scoring == "softmax" else sigmoid(as_float64(logits))
    keys = scores + (0 if bias is None else as_float64(bias))
    grouped = keys.reshape(len(keys), groups, keys.shape[1] // groups)
    group_keys = np.sort(grouped, axis=-1)[..., -group_top:].sum(-1)
    losers = argsort_descending(group_keys)[:, top_groups or groups :]
    np.put_along_axis(grouped, losers[..., None], -np.inf, axis=1)
    ids = argsort_descending(grouped.reshape(keys.shape))[:, :top_k]
    weights = np.take_along_axis(scores, ids, axis=-1)
    weights = weights * scale / (weights.sum(-1, keepdims=True) if renormalize else 1)
    return weights if expert_scales is None else weights * as_float64(expert_scales)[ids], ids


@case("route", dtypes=("float32",))
def _check_route(check: Check) -> None:
    logits, bias = (check.normal(*shape, dtype="float32") for shape in ((9, 160), (160,)))
    check(route, logits, 8)
    check(route, logits, 70, expert_scales=bias)
    check(route, np.zeros((1, 384), np.float32), 8)
    check(route, logits, 6, "sigmoid", True, bias, 2.5, groups=8, top_groups=3, group_top=2)


def dispatch(
    expert_ids: Array, num_experts: int, expert_map: Array | None = None
) -> tuple[Array, Array, Array]:
    local = (expert_ids if expert_map is None else expert_map[expert_ids]).ravel()
    pairs = np.argsort(local, kind="stable")[(local < 0).sum() :]
    row_tokens, token_rows = np.full((2, local.size), -1)
    row_tokens[: len(pairs)] = pairs // expert_ids.shape[1]
    token_rows[pairs] = np.arange(len(pairs))
    offsets = np.searchsorted(local[pairs], np.arange(num_experts + 1))
    return offsets, row_tokens, token_rows.reshape(expert_ids.shape)


def token_ranks(expert_ids: Array, expert_ranges: Array) -> Array:
    ids, (first, end) = expert_ids[:, :, None], expert_ranges.T
    return np.where(((ids >= first) & (ids < end)).any(1), np.arange(len(first)), len(first))


def tally(expert_ids: Array, counts: Array) -> None:
    np.add.at(counts, expert_ids, 1)


def _expert_linear(
    x: Array,
    weights: Array,
    biases: Array | None,
    expert: int,
    activation: str | None = None,
    gated: bool = False,
    alpha: float = 0.0,
    limit: float = 0.0,
) -> Array:
    operands = x, weights[expert], None if biases is None else biases[expert]
    if activation != "clamped_swiglu":
        return linear(*operands, activation=activation, gated=gated)
    gate, up = np.split(np.minimum(linear(*operands), limit), 2, axis=-1)
    return (np.maximum(up, -limit) + 1) * gate * sigmoid(alpha * gate)


def grouped_matmul(
    x: Array,
    weight: Array,
    offsets: Array,
    row_tokens: Array | None = None,
    *,
    bias: Array | None = None,
    activation: str | None = None,
    gated: bool = False,
    swiglu_alpha: float = 1.702,
    swiglu_limit: float = 7.0,
) -> Array:
    rows = x if row_tokens is None else x[row_tokens]
    out = np.zeros((len(rows), weight.shape[1] // (2 if gated else 1)))
    options = activation, gated, swiglu_alpha, swiglu_limit
    for expert, (start, end) in enumerate(itertools.pairwise(offsets)):
        out[start:end] = _expert_linear(rows[start:end], weight, bias, expert, *options)
    return out


def transposed_matmul(
    x: Array, weight: Array, offsets: Array, row_tokens: Array | None = None
) -> Array:
    return grouped_matmul(x, weight.transpose(0, 2, 1), offsets, row_tokens)


def grouped_outer(
    left: Array,
    right: Array,
    offsets: Array,
    left_tokens: Array | None = None,
    right_tokens: Array | None = None,
) -> Array:
    left = as_float64(left if left_tokens is None else left[left_tokens])
    right = as_float64(right if right_tokens is None else right[right_tokens])
    return np.stack([left[a:b].T @ right[a:b] for a, b in itertools.pairwise(offsets)])


def activation_backward(
    sums: Array,
    y_gradient: Array,
    row_weights: Array | None = None,
    *,
    activation: str | None = None,
    gated: bool = False,
) -> tuple[Array, Array, Array]:
    function, step = ACTIVATIONS[activation], 1e-7
    gate, up = (
        np.split(as_float64(sums), 2, axis=-1) if gated else (as_float64(sums), np.ones(sums.shape))
    )
    weights, y = 1 if row_weights is None else as_float64(row_weights)[:, None], function(gate) * up
    given = as_float64(y_gradient) * weights
    parts = [given * up * (function(gate) - function(gate - step)) / step, given * function(gate)]
    return np.hstack(parts[: 1 + gated]), y * weights, (as_float64(y_gradient) * y).sum(-1)


def combine(rows: Array, weights: Array, token_rows: Array) -> Array:
    return np.where(
        token_rows[..., None] >= 0, as_float64(rows[token_rows]) * as_float64(weights)[..., None], 0
    ).sum(1)


def fused_moe(
    x: Array,
    weights: Array,
    expert_ids: Array,
    gate_up: Array,
    down: Array,
    expert_map: Array | None = None,
    *,
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    activation: str | None = "silu",
    gated: bool = True,
    swiglu_alpha: float = 1.702,
    swiglu_limit: float = 7.0,
) -> Array:
    options = activation, gated, swiglu_alpha, swiglu_limit
    local = expert_ids if expert_map is None else expert_map[expert_ids]
    out = np.zeros((len(x), down.shape[1]))
    for expert in np.unique(local[local >= 0]):
        tokens, choices = np.nonzero(local == expert)
        hidden = _expert_linear(x[tokens], gate_up, gate_up_bias, expert, *options)
        rows = _expert_linear(hidden, down, down_bias, expert)
        np.add.at(out, tokens, rows * as_float64(weights[tokens, choices, None]))
    return out


@case("MoE of {} tokens, {} experts", (5, 70, 264, 40), (350, 5, 72, 136), (1600, 3, 40, 264))
def _check_moe(
    check: Check, tokens: int, experts: int, hidden_size: int, intermediate_size: int
) -> None:
    x = check.normal(tokens, hidden_size)
    gate_up = check.weight(experts, 2 * intermediate_size, hidden_size)
    down = check.weight(experts, hidden_size, intermediate_size)
    skew = np.linspace(0, 3, experts + 1)
    weights, ids = route(check.rng.standard_normal((tokens, experts + 1)) + skew, 2)
    weights, ids = weights.astype(np.float32), ids.astype(np.int32)
    expert_map = (np.arange(experts + 1, dtype=np.int32) + 2) % (experts + 1) - 1
    check(fused_moe, x, weights, ids, gate_up, down, expert_map)
    offsets, row_tokens, token_rows = check(dispatch, ids, experts, expert_map)
    counts = np.full(experts + 1, 2**32 - 1)
    on_device = check.upload(counts)
    check.target.ops.tally(check.upload(ids), on_device)
    tally(ids, counts)
    check.compare("tally", on_device, counts)
    check(token_ranks, ids, np.array([[0, 2], [2, 2], [2, 3], [2, experts + 1]], np.int32))
    [rows] = check(grouped_matmul, x, gate_up, offsets, row_tokens)
    sums = Typed(rows, check.dtype)
    check(combine, sums, weights, token_rows)
    check(transposed_matmul, x, down, offsets, row_tokens)
    gradient = check.normal(len(rows), intermediate_size, scale=len(rows) ** -0.5)
    check(grouped_outer, x, gradient, offsets, row_tokens)
    check(activation_backward, sums, gradient, weights.ravel(), activation="silu", gated=True)


@case("biased, clamped MoE of {} tokens", (3, 1032), (130, 40))
def _check_biased_moe(check: Check, tokens: int, hidden_size: int) -> None:
    """On a GPU, the few tokens split the depth, and the many go to a library if there is one."""
    x = check.normal(tokens, hidden_size)
    gate_up, down = check.weight(3, 48, hidden_size), check.weight(3, 40, 24)
    first, second = (check.normal(3, size, scale=0.5, dtype="float32") for size in (48, 40))
    weights, ids = route(check.rng.standard_normal((tokens, 4)), 2)
    ids, expert_map = ids.astype(np.int32), np.array([2, -1, 0, 1], np.int32)
    options = {"activation": "clamped_swiglu", "gated": True, "swiglu_limit": 1.25}
    experts = x, weights.astype(np.float32), ids, gate_up, down, expert_map
    check(fused_moe, *experts, gate_up_bias=first, down_bias=second, **options)
    offsets, row_tokens, _ = check(dispatch, ids, 3, expert_map)
    check(grouped_matmul, x, gate_up, offsets, row_tokens, bias=first, swiglu_alpha=0.8, **options)


def add_shared(routed: Array, shared: Array, gate: Array | None = None) -> Array:
    weight = 1 if gate is None else sigmoid(as_float64(gate))
    return as_float64(routed) + as_float64(shared) * weight


@case("add_shared, {} wide", (77,), (4104,))
def _check_add_shared(check: Check, hidden_size: int) -> None:
    routed, shared = check.normal(3, hidden_size), check.normal(3, hidden_size)
    check(add_shared, routed, shared, check.normal(3, 1, dtype="float32"))
