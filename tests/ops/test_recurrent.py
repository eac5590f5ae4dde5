"""What the cases of the recurrent ops leave out: exact bits, extreme values and bad batches."""

from itertools import pairwise

import numpy as np
import pytest

from paddle_moe import ops
from tests.support.op_calls import valid_calls
from tests.support.tensors import check, normal, run, tensor

HEADS, KEY_DIM, VALUE_DIM, TAPS = 4, 27, 75, 4
CHANNELS = 2 * 2 * KEY_DIM + HEADS * VALUE_DIM


class Layer:
    """The three ops over one projection, with three slots of state."""

    def __init__(self, rule):
        rng = np.random.default_rng(1)
        self.rule, self.conv = rule, tensor(normal(rng, TAPS, CHANNELS))
        self.per_head, self.norm = tensor(normal(rng, HEADS) - 1), tensor(normal(rng, VALUE_DIM))
        self.history = tensor(np.full((3, TAPS - 1, CHANNELS), np.nan, np.float32))
        self.state = tensor(np.full((3, HEADS, KEY_DIM, VALUE_DIM), np.nan, np.float32))

    def __call__(self, x, *batch):
        x, batch = tensor(x), [tensor(np.array(each)) for each in batch]
        y = ops.causal_conv(x, self.conv, None, self.history, *batch)
        weights = self.per_head, self.per_head
        y = ops.recurrence(y, x, *weights, self.state, *batch, rule=self.rule, skip=self.per_head)
        return ops.gated_norm(y, x, self.norm, groups=HEADS, gate_start=9).numpy()


@pytest.mark.cpu_only
@pytest.mark.parametrize("rule", ["delta", "mamba2"])
def test_the_bits_do_not_depend_on_chunks_neighbours_or_threads(backend, rng, set_threads, rule):
    x, layer = normal(rng, 40, CHANNELS + 2 * HEADS), Layer(rule)
    whole = layer(x, [0, 40], [-1], [-1] * 40)
    assert np.isfinite(whole).all()
    set_threads(3)
    neighbour, slot = np.full_like(x[:2], np.nan), -1
    for step, (first, end) in enumerate(pairwise([0, 1, 2, 4, 7, 8, 9, 30, 31, 40])):
        new_slot = step // 2 % 2
        writes = [-1, 2] + [-1] * (end - first - 1) + [new_slot]
        rows = np.concatenate([neighbour, x[first:end]])
        out = layer(rows, [0, 2, len(rows)], [-1, slot], writes)
        np.testing.assert_array_equal(out[2:], whole[first:end])
        slot = new_slot


@pytest.mark.cpu_only
def test_a_decaying_state_skips_the_subnormals(backend):
    call = valid_calls(1)["recurrence"] | {"rule": "mamba2", "dt_min": 1.0, "dt_max": 1.0}
    call["x"][:], call["a_log"] = 0, np.zeros(2, np.float32)
    state = tensor(call["state"] * np.float32(2e-38))
    run("recurrence", **call | {"state": state})
    assert not state.numpy()[0].any()
    assert np.float32(2e-38) * np.float32(0.25) > 0, "the caller's own arithmetic changed"


@pytest.mark.parametrize("rule", ["delta", "mamba2"])
def test_saturated_gates_and_keys_of_zeros(backend, rule):
    call = valid_calls(6)["recurrence"] | {"rule": rule}
    call["gates"] = np.tile(np.float32([[200], [-200], [25], [-25], [0], [1]]), 8)
    call["x"] *= np.float32([[0.1], [1], [0.1], [1], [0], [1]])
    check("recurrence", **call)


@pytest.mark.parametrize("op", ["causal_conv", "recurrence"])
def test_a_step_without_tokens(backend, op):
    call = valid_calls(1)[op]
    call |= {name: call[name][:0] for name in ("x", "gates", "write_slots") if name in call}
    assert len(run(op, **call | {"query_starts": np.array([0, 0])})) == 0


@pytest.mark.parametrize("op", ["causal_conv", "recurrence"])
@pytest.mark.parametrize("starts", [[1, 20, 30, 40], [0, 35, 3, 40], [0, -9, 3, 40], [0, 1, 2, 39]])
def test_sequences_that_do_not_tile_the_rows(backend, op, starts):
    batch = {"query_starts": np.array(starts), "read_slots": np.array([1, 1, -1])}
    with pytest.raises(ValueError, match="query_starts"):
        run(op, **valid_calls(40)[op] | batch)
