"""References and cases for the ops of a recurrent layer."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from paddle_moe.ops.reference.cases import Check, Typed, case
from paddle_moe.ops.reference.dense import rms_norm
from paddle_moe.ops.reference.numerics import ACTIVATIONS, Array, as_float64, sigmoid


def _scan(
    step: Callable[[int, Array], tuple[Array, Array]],
    state: Array,
    query_starts: Array,
    read_slots: Array,
    write_slots: Array,
) -> Array:
    """`step(token, state before it)` returns the token's output and the state after it."""
    rows = []
    for (first, end), slot in zip(pairwise(query_starts), read_slots, strict=True):
        current = as_float64(state[slot]) if slot >= 0 else np.zeros(state.shape[1:])
        for token in range(first, end):
            row, current = step(token, current)
            rows.append(row)
            if write_slots[token] >= 0:
                state[write_slots[token]] = current
    return np.array(rows)


def causal_conv(
    x: Array,
    weight: Array,
    bias: Array | None,
    state: Array,
    query_starts: Array,
    read_slots: Array,
    write_slots: Array,
) -> Array:
    def step(token: int, history: Array) -> tuple[Array, Array]:
        window = np.vstack([history, as_float64(x[token, : weight.shape[1]])])
        summed = (window * as_float64(weight)).sum(0) + (0 if bias is None else as_float64(bias))
        return ACTIVATIONS["silu"](summed), window[1:]

    return _scan(step, state, query_starts, read_slots, write_slots)


def recurrence(
    x: Array,
    gates: Array,
    a_log: Array,
    dt_bias: Array,
    state: Array,
    query_starts: Array,
    read_slots: Array,
    write_slots: Array,
    *,
    rule: str,
    skip: Array | None = None,
    dt_min: float = 0.0,
    dt_max: float | None = None,
) -> Array:
    x, gates = as_float64(x), as_float64(gates)
    _, heads, key_dim, value_dim = state.shape
    values = heads * value_dim
    keys = (x.shape[1] - values) // 2
    if rule == "delta":
        q, k, v = np.split(x, [keys, 2 * keys], axis=1)
    else:
        v, k, q = np.split(x, [values, values + keys], axis=1)
    q, k = (y.reshape(len(x), -1, key_dim).repeat(heads * key_dim // keys, 1) for y in (q, k))
    v = v.reshape(len(x), heads, value_dim)
    dt = np.logaddexp(0, gates[:, -heads:] + as_float64(dt_bias)).clip(dt_min, dt_max)
    decay = np.exp(-np.exp(as_float64(a_log)) * dt)
    if rule == "delta":
        q, k = (y / np.sqrt((y * y).sum(-1, keepdims=True) + 1e-6) for y in (q, k))
        q = q / math.sqrt(key_dim)

    def step(t: int, matrices: Array) -> tuple[Array, Array]:
        matrices = matrices * decay[t, :, None, None]
        if rule == "delta":
            beta = sigmoid(gates[t, -2 * heads : -heads, None])
            u = beta * (v[t] - np.einsum("hk,hkv->hv", k[t], matrices))
        else:
            u = dt[t, :, None] * v[t]
        matrices = matrices + k[t, :, :, None] * u[:, None]
        return np.einsum("hk,hkv->hv", q[t], matrices), matrices

    out = _scan(step, state, query_starts, read_slots, write_slots)
    return (out if skip is None else out + as_float64(skip)[:, None] * v).reshape(len(x), values)


def gated_norm(
    x: Array,
    gate: Array,
    weight: Array,
    epsilon: float = 1e-6,
    *,
    groups: int = 1,
    gate_first: bool = False,
    gate_start: int = 0,
) -> Array:
    factor = ACTIVATIONS["silu"](as_float64(gate[:, gate_start : gate_start + x.shape[1]]))
    grouped = (as_float64(x) * (factor if gate_first else 1)).reshape(len(x), groups, -1)
    normed = np.reshape(rms_norm(grouped, weight.reshape(-1, grouped.shape[2]), epsilon), x.shape)
    return normed if gate_first else normed * factor


# Each sequence of a step: the slot that it reads, its length, and {token: slot that it writes}.
_STEPS: tuple[tuple[tuple[int, int, dict[int, int]], ...], ...] = (
    ((-1, 19, {1: 0, 18: 1}), (-1, 0, {}), (-1, 2, {1: 2})),
    ((0, 3, {0: 3, 1: 4, 2: 5}), (1, 37, {20: 1, 36: 6}), (0, 1, {}), (2, 3, {0: 2, 2: 7})),
    tuple((slot, 1, {0: slot}) for slot in range(8)),
    ((5, 1, {}), (1, 1, {})),
)


def _check_steps(
    check: Check,
    op: Callable[..., Array],
    inputs: Callable[[int], list[Typed | None]],
    state_shape: tuple[int, ...],
    **options: Any,
) -> None:
    """Checks a state by the later results that depend on it, as its order is the op's own."""
    expected_state = np.full((8, *state_shape), np.nan, np.float32)
    state = check.upload(expected_state.copy())
    for sequences in _STEPS:
        starts = np.cumsum([0, *(length for _, length, _ in sequences)], dtype=np.int32)
        reads = np.array([slot for slot, _, _ in sequences], np.int32)
        writes = [written.get(t, -1) for _, length, written in sequences for t in range(length)]
        slots = starts, reads, np.array(writes, np.int32)
        given = inputs(len(writes))
        expected = op(*(each and each.values for each in given), expected_state, *slots, **options)
        actual = getattr(check.target.ops, op.__name__)(
            *map(check.upload, given),
            state,
            *map(check.upload, slots),
            **{name: check.upload(value) for name, value in options.items()},
        )
        check.compare(op.__name__, actual, expected)


@case("causal_conv, {} taps, {} of {} channels", (4, 2056, 2064), (2, 77, 77), (7, 30, 35))
def _check_causal_conv(check: Check, taps: int, channels: int, width: int) -> None:
    weight = check.normal(taps, channels, scale=0.5, dtype="float32")
    bias = check.normal(channels, dtype="float32") if taps > 2 else None
    _check_steps(
        check,
        causal_conv,
        lambda tokens: [check.normal(tokens, width), weight, bias],
        (taps - 1, channels),
    )


@case(
    "recurrence, {}, {} heads with {} keys, {} x {}",
    ("delta", 2, 1, 128, 40),
    ("delta", 2, 2, 131, 7),
    ("mamba2", 4, 2, 13, 5),
    ("mamba2", 1, 1, 256, 32),
)
def _check_recurrence(
    check: Check, rule: str, heads: int, key_heads: int, key_dim: int, value_dim: int
) -> None:
    a_log, dt_bias, skip = check.normal(3, heads, dtype="float32").values
    constants = [Typed(a_log - 3, "float32"), Typed(dt_bias, "float32")]
    width = 2 * key_heads * key_dim + heads * value_dim
    mamba = {"skip": skip, "dt_min": 0.25, "dt_max": 1.5} if rule == "mamba2" else {}
    scale = key_dim**-0.25 if mamba else 4.0
    _check_steps(
        check,
        recurrence,
        lambda tokens: [
            check.normal(tokens, width, scale=scale),
            check.normal(tokens, 2 * heads + 3),
            *constants,
        ],
        (heads, key_dim, value_dim),
        rule=rule,
        **mamba,
    )


@case("gated_norm, {} groups of {}", (7, 128), (3, 141), (1, 2600))
def _check_gated_norm(check: Check, groups: int, group_dim: int) -> None:
    width = groups * group_dim
    x, gate = check.normal(3, width), check.normal(3, width + 16)
    check(gated_norm, x, gate, check.normal(group_dim, dtype="float32"), groups=groups)
    weight = check.normal(width, dtype="float32")
    check(gated_norm, x, gate, weight, 0.1, groups=groups, gate_first=True, gate_start=8)
