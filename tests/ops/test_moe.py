import numpy as np
import pytest

from paddle_moe import ops
from paddle_moe.formats import QUANT_TYPES
from paddle_moe.ops import reference
from tests.support import a8w8
from tests.support.tensors import (
    FLOAT_TYPES,
    assert_close,
    away_from_ties,
    check,
    matrices,
    normal,
    run,
    tensor,
)

pytestmark = pytest.mark.usefixtures("backend")

# (tokens, experts, top_k, hidden_size, intermediate_size)
SHAPES = [
    (0, 4, 2, 16, 8),
    (1, 8, 3, 70, 33),
    (17, 7, 7, 64, 64),
    (129, 12, 2, 130, 100),
    (2100, 3, 2, 9, 5),
]


def skewed_routing(rng, tokens, experts, top_k):
    logits = normal(rng, tokens, experts) + np.linspace(0, 4, experts, dtype=np.float32)
    weights, ids = reference.route(logits, top_k)
    return weights.astype(np.float32), ids


def layer(rng, tokens, experts, top_k, hidden_size, intermediate_size, dtype="float32"):
    """The arguments of fused_moe."""
    gate_up = matrices(rng, experts, 2 * intermediate_size, hidden_size, dtype=dtype)
    down = matrices(rng, experts, hidden_size, intermediate_size, dtype=dtype)
    return (
        normal(rng, tokens, hidden_size),
        *skewed_routing(rng, tokens, experts, top_k),
        gate_up,
        down,
    )


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_fused_moe_is_right_and_the_same_packed_or_plain(rng, shape, dtype):
    *inputs, gate_up, down = layer(rng, *shape, dtype)
    plain = check("fused_moe", *inputs, gate_up, down)
    np.testing.assert_array_equal(
        run("fused_moe", *inputs, ops.pack(tensor(gate_up)), ops.pack(tensor(down))), plain
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_each_step_apart(rng, shape):
    x, weights, ids, gate_up, down = layer(rng, *shape)
    offsets, row_tokens, token_rows = check("dispatch", ids, len(down))
    hidden = check("grouped_matmul", x, gate_up, offsets, row_tokens, activation="silu", gated=True)
    out = check("combine", check("grouped_matmul", hidden, down, offsets), weights, token_rows)
    assert_close(out, reference.fused_moe(x, weights, ids, gate_up, down))


@pytest.mark.parametrize("tokens", [16, 128, 129, 700])
@pytest.mark.parametrize("experts", [0, 5, 256, 600, 3000])
def test_dispatch_with_and_without_a_map(rng, tokens, experts):
    ids = rng.integers(experts + 3, size=(tokens, 8))
    check("dispatch", ids, experts, rng.permutation(np.arange(-3, experts).clip(-1)))
    if experts:
        check("dispatch", ids % experts, experts)


@pytest.mark.parametrize("name", ["expert_ids", "expert_map"])
def test_a_long_dispatch_reports_a_bad_index(name):
    arguments = {"expert_ids": np.zeros((700, 8), np.int32), "expert_map": np.arange(4)}
    arguments[name].flat[-1] = 4
    with pytest.raises(ValueError, match=name):
        run("dispatch", num_experts=4, **arguments)
        ops.synchronize()


def test_grouped_matmul_finds_its_rows_among_many_experts(rng):
    counts = rng.integers(3, size=300) * (rng.random(300) < 0.2)
    counts[[127, 128, 299]] = 140, 1, 2
    offsets = np.cumsum([0, *counts])
    check("grouped_matmul", normal(rng, offsets[-1] + 3, 8), matrices(rng, 300, 8, 8), offsets)


def test_combine_with_many_experts_a_token(rng):
    check("combine", normal(rng, 30, 20), normal(rng, 3, 11), rng.integers(-1, 30, size=(3, 11)))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.cpu_only
def test_a8w8_experts(rng, shape, monkeypatch):
    tokens, experts, top_k, hidden_size, intermediate_size = shape
    x = away_from_ties(rng, tokens, hidden_size)
    gate_up = away_from_ties(
        rng, experts, 2 * intermediate_size, hidden_size, scale=hidden_size**-0.5
    )
    down = away_from_ties(
        rng, experts, hidden_size, intermediate_size, scale=intermediate_size**-0.5
    )
    weights, ids = skewed_routing(rng, tokens, experts, top_k)
    packed_gate_up, packed_down = ops.pack(tensor(gate_up), "a8w8"), ops.pack(tensor(down), "a8w8")
    offsets, row_tokens, token_rows = run("dispatch", ids, experts)
    monkeypatch.setattr(reference.moe, "linear", a8w8.linear)
    gating = {"activation": "silu", "gated": True}
    inner = run("grouped_matmul", x, packed_gate_up, offsets, row_tokens, **gating)
    assert_close(
        inner,
        reference.grouped_matmul(x, gate_up, offsets, row_tokens, **gating),
    )

    fused = run("fused_moe", x, weights, ids, packed_gate_up, packed_down)
    rows = run("grouped_matmul", inner, packed_down, offsets)
    assert_close(fused, reference.combine(rows, weights, token_rows))
    # A hidden value near a tie may round either way, so those tokens have only the check above.
    near_tie = (np.abs(a8w8.quantize(inner)[0] % 1 - 0.5) < 1e-4).any(-1)
    clear = ~near_tie[token_rows].any(-1)
    assert clear.sum() >= tokens // 2
    assert_close(fused[clear], reference.fused_moe(x, weights, ids, gate_up, down)[clear])


def test_every_token_to_the_same_two_experts_after_a_call_full_of_nan(rng):
    x, weights, ids, gate_up, down = layer(rng, 300, 9, 2, 128, 64)
    assert np.isnan(run("fused_moe", x * np.nan, weights, ids, gate_up, down)).all()
    check("fused_moe", x, weights, np.tile([7, 2], (300, 1)), gate_up, down)


def test_one_expert_chosen_twice_counts_twice(rng):
    x, weights, _, gate_up, down = layer(rng, 3, 4, 2, 16, 8)
    check("fused_moe", x, weights, np.ones((3, 2), np.int32), gate_up, down)


def test_ungated_experts_with_another_output_width(rng):
    x, weights, ids, up, _ = layer(rng, 11, 5, 2, 24, 35)
    check(
        "fused_moe", x, weights, ids, up, matrices(rng, 5, 90, 70), activation="relu2", gated=False
    )


def test_expert_maps_split_the_sum(rng):
    x, weights, ids, gate_up, down = layer(rng, 40, 7, 3, 33, 20)
    total = 0
    for local in ([6, 0, 3], [1, 2, 4, 5], []):
        expert_map = np.full(7, -1)
        expert_map[local] = np.arange(len(local))
        part = check("fused_moe", x, weights, ids, gate_up[local], down[local], expert_map)
        offsets, row_tokens, token_rows = check("dispatch", ids, len(local), expert_map)
        hidden = check(
            "grouped_matmul", x, gate_up[local], offsets, row_tokens, activation="silu", gated=True
        )
        rows = check("grouped_matmul", hidden, down[local], offsets)
        rows[offsets[-1] :] = np.nan
        assert_close(check("combine", rows, weights, token_rows), part)
        total += part
    assert_close(total, reference.fused_moe(x, weights, ids, gate_up, down))


@pytest.mark.parametrize("shape", SHAPES)
def test_biases_and_the_clamped_activation(rng, shape):
    x, weights, ids, gate_up, down = layer(rng, *shape)
    first, second = (normal(rng, *weight.shape[:2]) for weight in (gate_up, down))
    clamped = {"activation": "clamped_swiglu", "swiglu_alpha": 1.3, "swiglu_limit": 1.5}
    operands = x, weights, ids, gate_up, down
    check("fused_moe", *operands, gate_up_bias=first, down_bias=second, **clamped)
    check("fused_moe", *operands, down_bias=second)


def test_the_clamps_keep_nan(rng):
    x, weights, ids, gate_up, down = layer(rng, 2, 2, 1, 8, 4)
    gate_up[0, 0], gate_up[1, 4], ids[:, 0] = np.nan, np.nan, [0, 1]
    out = run("fused_moe", x, weights, ids, gate_up, down, activation="clamped_swiglu")
    assert np.isnan(out).all()


def test_float16_is_narrowed_only_after_weighting():
    x, gate_up = np.full((1, 1), 10, np.float16), np.ones((1, 2, 1), np.float16)
    down = np.full((1, 1, 1), 1000, np.float16)  # the expert gives 1e5
    out = check("fused_moe", x, np.float32([[0.1]]), np.int32([[0]]), gate_up, down)
    assert out.dtype == np.float16


@pytest.mark.parametrize("quant_type", [None, *QUANT_TYPES])
@pytest.mark.cpu_only
def test_a_token_gets_the_same_bits_in_any_batch_on_any_threads(rng, set_threads, quant_type):
    x, weights, ids, *plain = layer(rng, 230, 5, 3, 100, 70, "bfloat16")
    packed = [ops.pack(tensor(weight), quant_type) for weight in plain]
    biases = {"gate_up_bias": normal(rng, 5, 140), "down_bias": normal(rng, 5, 100)}
    whole = run("fused_moe", x, weights, ids, *packed, **biases)
    for threads, rows in [
        (1, slice(None)),
        (7, slice(None)),
        (3, slice(100, 101)),
        (2, slice(3, 20)),
    ]:
        set_threads(threads)
        np.testing.assert_array_equal(
            run("fused_moe", x[rows], weights[rows], ids[rows], *packed, **biases), whole[rows]
        )


@pytest.mark.slow
@pytest.mark.cpu_only
def test_rows_times_width_past_two_to_the_31(rng, backend):
    if backend != ops.available_isas()[-1]:
        pytest.skip("9 GB of output: once is enough, as the index arithmetic is shared")
    tokens, top_k, width = 2**15 + 8, 8, 2**13
    x, weights, ids, gate_up, down = layer(rng, tokens, 8, top_k, 2, width // 2)
    last = slice(-5, None)
    expected = reference.fused_moe(x[last], weights[last], ids[last], gate_up, down)
    assert_close(run("fused_moe", x, weights, ids, gate_up, down)[last], expected)

    handle = ops.dispatch(tensor(ids), 8)
    rows = ops.grouped_matmul(tensor(x), tensor(gate_up), handle.offsets, handle.row_tokens)
    assert rows.shape[0] * rows.shape[1] > 2**31
    out = ops.combine(rows, tensor(weights[last]), handle.token_rows[last]).numpy()
    assert_close(
        out, np.einsum("tk,tkoi,ti->to", weights[last], gate_up[ids[last]], x[last], dtype=float)
    )
