"""The ops of a recurrent layer: a gated delta net or Mamba-2.

`causal_conv` and `recurrence` take sequences packed without padding, of which sequence s has rows
query_starts[s] to query_starts[s + 1]. They keep their state in a float32 tensor [slots, ...]:

- `read_slots[s]` is the slot with the state before sequence s's first row, or -1 for zeros.
- `write_slots[t]` is the slot that gets the state after row t, or -1 for none.

A sequence may write the slot that it reads. No slot may be written twice, or be written by one
sequence and read by another.

All three ops can read one projection [tokens, convolved channels | norm's gate | gates] in place.
"""

import math

from paddle_moe.ops.native import call, paddle

__all__ = ["causal_conv", "gated_norm", "recurrence"]


def causal_conv(
    x: paddle.Tensor,
    weight: paddle.Tensor,
    bias: paddle.Tensor | None,
    state: paddle.Tensor,
    query_starts: paddle.Tensor,
    read_slots: paddle.Tensor,
    write_slots: paddle.Tensor,
) -> paddle.Tensor:
    """SiLU of a depthwise causal convolution of the first `channels` columns of x [tokens, width].

    `weight` is [taps, channels], and its last tap multiplies the current token. `state` is [slots,
    taps - 1, channels], and holds a sequence's last inputs, oldest first. Returns [tokens,
    channels].
    """
    return call("causal_conv", x, weight, bias, state, query_starts, read_slots, write_slots)[0]


def recurrence(
    x: paddle.Tensor,
    gates: paddle.Tensor,
    a_log: paddle.Tensor,
    dt_bias: paddle.Tensor,
    state: paddle.Tensor,
    query_starts: paddle.Tensor,
    read_slots: paddle.Tensor,
    write_slots: paddle.Tensor,
    *,
    rule: str,
    skip: paddle.Tensor | None = None,
    dt_min: float = 0.0,
    dt_max: float | None = None,
) -> paddle.Tensor:
    """For each token and head, `S = decay * S + outer(k, u)`, and the output is `q @ S + skip * v`.

    `state` is [slots, heads, key_dim, value_dim], and only this op knows the order within a head.
    `a_log`, `dt_bias` and `skip` (Mamba's D) are [heads]. Consecutive heads share a key head, and
    the number of those follows from x's width. Only the last columns of `gates` [tokens, width] are
    read. With `dt = clip(softplus(a + dt_bias), dt_min, dt_max)`, the decay is
    `exp(-exp(a_log) * dt)`.

    - "delta": x is [tokens, q | k | v], and `gates` ends in [b | a]. q and k are L2-normalised, q
      is divided by sqrt(key_dim), and `u = sigmoid(b) * (v - k @ (decay * S))`.
    - "mamba2": x is [tokens, v | k | q], which Mamba calls x, B and C. `gates` ends in a, and
      `u = dt * v`.

    Returns [tokens, heads * value_dim].
    """
    tensors = x, gates, a_log, dt_bias, skip, state, query_starts, read_slots, write_slots
    return call("recurrence", *tensors, rule, dt_min, math.inf if dt_max is None else dt_max)[0]


def gated_norm(
    x: paddle.Tensor,
    gate: paddle.Tensor,
    weight: paddle.Tensor,
    epsilon: float = 1e-6,
    *,
    groups: int = 1,
    gate_first: bool = False,
    gate_start: int = 0,
) -> paddle.Tensor:
    """`rms_norm(x) * weight * silu(gate)` for x [tokens, width], normalised in `groups` parts.

    If `gate_first`, as in Mamba-2, it is `rms_norm(x * silu(gate)) * weight`. `weight` is [width],
    or [width / groups] if the groups share it. `gate` may be wider than x, and is read from column
    `gate_start` on.
    """
    return call("gated_norm", x, gate, weight, epsilon, groups, gate_first, gate_start)[0]
