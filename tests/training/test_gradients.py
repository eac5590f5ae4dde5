"""Each op's gradients, against float64 autograd of a naive version."""

from functools import partial

import numpy as np
import pytest

from paddle_moe import ops
from paddle_moe.ops import reference
from paddle_moe.ops.native import paddle
from tests.support.op_calls import valid_calls
from tests.support.tensors import FLOAT_TYPES, array, matrices, normal, tensor
from tests.training import naive


def gradients(function, arguments, wide):
    """Returns the gradients of a random weighting of the outputs, for every float argument."""
    floats = [isinstance(a, np.ndarray) and a.dtype.kind != "i" for a in arguments]
    tensors = [
        tensor(a.astype(float) if f and wide else a) for a, f in zip(arguments, floats, strict=True)
    ]
    leaves = [t for t, is_float in zip(tensors, floats, strict=True) if is_float]
    for leaf in leaves:
        leaf.stop_gradient = False
    outputs, rng = function(*tensors), np.random.default_rng(1)
    outputs = [
        o for o in (outputs if isinstance(outputs, tuple) else [outputs]) if o.is_floating_point()
    ]
    seeds = [paddle.to_tensor(rng.integers(-8, 9, o.shape) / 8).astype(o.dtype) for o in outputs]
    paddle.autograd.backward(outputs, seeds)
    assert all(leaf.grad.dtype == leaf.dtype for leaf in leaves)
    return [array(leaf.grad).astype(float) for leaf in leaves]


def check(ours, theirs, *arguments, **options):
    expected = gradients(partial(theirs, **options), arguments, wide=True)
    actual = gradients(partial(ours, **options), arguments, wide=False)
    tolerance = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}[arguments[0].dtype.name]
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())


def unfused(x, weights, ids, gate_up, down, expert_map=None, **activation):
    offsets, row_tokens, token_rows = ops.dispatch(ids, len(down), expert_map)
    hidden = ops.grouped_matmul(x, gate_up, offsets, row_tokens, **activation)
    return ops.combine(ops.grouped_matmul(hidden, down, offsets), weights, token_rows)


def skewed_layer(rng, tokens, hidden, width, dtype="float32", gated=True):
    """Of six experts, the first gets nearly every token, and the last none."""
    weights, ids = reference.route(normal(rng, tokens, 6) + np.array([4, 1, 0, 0, -1, -99]), 2)
    gate_up, down = (
        matrices(rng, 6, (1 + gated) * width, hidden, dtype=dtype),
        matrices(rng, 6, hidden, width, dtype=dtype),
    )
    return normal(rng, tokens, hidden, dtype=dtype), weights.astype(np.float32), ids, gate_up, down


@pytest.mark.parametrize("form", [ops.fused_moe, unfused])
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("shape", [(1, 8, 8), (17, 37, 11), (140, 264, 72)])
def test_experts(backend, rng, shape, dtype, form):
    check(form, naive.fused_moe, *skewed_layer(rng, *shape, dtype), activation="silu", gated=True)


@pytest.mark.parametrize("form", [ops.fused_moe, unfused])
@pytest.mark.parametrize("activation", naive.ACTIVATIONS)
def test_ungated_experts_of_which_some_are_on_other_ranks(backend, rng, activation, form):
    layer, expert_map = skewed_layer(rng, 20, 9, 21, gated=False), np.array([2, -1, 0, -1, 5, 1])
    check(form, naive.fused_moe, *layer, expert_map, activation=activation, gated=False)


@pytest.mark.parametrize("form", [ops.fused_moe, unfused])
def test_with_no_tokens_the_weights_gradients_are_zero(rng, form):
    *_, gate_up, down = gradients(
        partial(form, activation="silu", gated=True), skewed_layer(rng, 0, 8, 4), False
    )
    assert gate_up.shape == (6, 8, 8) and not gate_up.any() and not down.any()


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize("scaled", [False, True])
def test_route(backend, rng, scoring, renormalize, scaled):
    bias = normal(rng, 11, scale=0.1)

    def call(route, logits):
        typed = tensor(bias).astype(logits.dtype)
        scales = typed * 10 if scaled else None
        return route(logits, 3, scoring, renormalize, typed, 2.5, expert_scales=scales)

    check(partial(call, ops.route), partial(call, naive.route), normal(rng, 9, 11))


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_linear_and_norm(backend, rng, dtype):
    x, weight = normal(rng, 2, 70, 40, dtype=dtype), matrices(rng, 132, 40, dtype=dtype)
    check(ops.linear, naive.linear, x, weight)
    check(ops.linear, naive.linear, x, weight, normal(rng, 132), activation="gelu", gated=True)
    check(ops.rms_norm, naive.rms_norm, x, weight[0])
    for kept in (slice(None), slice(1)):

        def call(norm, x, weight, residual, kept=kept):
            return norm(x, weight, residual=residual, x_scale=0.3, sum_scale=0.6)[kept]

        arguments = x, weight[0], x[::-1].copy()
        check(partial(call, ops.rms_norm), partial(call, naive.rms_norm), *arguments)


def test_the_router_gets_its_gradient_when_the_bias_depends_on_it_too(rng):
    x, _, _, gate_up, down = skewed_layer(rng, 9, 8, 4)

    def layer(api, x, router, gate_up, down):
        logits = api.linear(x, router)
        return api.fused_moe(x, *api.route(logits, 2, bias=logits[0] * 0), gate_up, down)

    check(partial(layer, ops), partial(layer, naive), x, matrices(rng, 6, 8), gate_up, down)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize("queries", [9, 4])
def test_attention(rng, queries, side, causal):
    q, k, v = normal(rng, 4, queries, 6, 8), normal(rng, 4, 9, 2, 8), normal(rng, 4, 9, 2, 5)
    padding = {"lengths": tensor(np.array([9, 6, 2, 0])), "padding_side": side} if side else {}
    check(ops.attention, naive.attention, q, k, v, causal, **padding)


@pytest.mark.parametrize("op", ["linear", "grouped_matmul", "fused_moe"])
def test_a_packed_weight_raises(op):
    call = {name: tensor(value) for name, value in valid_calls()[op].items()}
    name = "down" if op == "fused_moe" else "weight"
    call["x"].stop_gradient, call[name] = False, ops.pack(call[name])
    with pytest.raises(Exception, match="a packed weight has no gradient"):
        getattr(ops, op)(**call).sum().backward()


@pytest.mark.parametrize(
    ("op", "options", "trained", "message"),
    [
        ("fused_moe", {"activation": "clamped_swiglu"}, "x", "only for the forward pass"),
        ("fused_moe", {"gate_up_bias": np.ones((4, 12), "f4")}, "x", "no gradient with a bias"),
        ("fused_moe", {"down_bias": np.ones((4, 8), "f4")}, "down_bias", "no gradient with a bias"),
        ("grouped_matmul", {"bias": np.ones((4, 12), "f4")}, "bias", "no gradient with a bias"),
    ],
)
def test_an_option_without_a_gradient_raises(op, options, trained, message):
    call = {name: tensor(value) for name, value in (valid_calls()[op] | options).items()}
    call[trained].stop_gradient = False
    with pytest.raises(Exception, match=message):
        getattr(ops, op)(**call).sum().backward()


@pytest.mark.parametrize("form", [ops.fused_moe, unfused])
def test_a_router_made_of_paddles_own_ops(rng, form):
    x, _, _, gate_up, down = skewed_layer(rng, 9, 8, 4)

    def layer(experts, x, router, gate_up, down):
        weights, ids = paddle.topk(paddle.nn.functional.softmax(x @ router), 2)
        return experts(x, weights, ids, gate_up, down, activation="silu", gated=True)

    check(
        partial(layer, form), partial(layer, naive.fused_moe), x, matrices(rng, 8, 6), gate_up, down
    )


def test_a_second_derivative_raises(rng):
    x, weight = (paddle.to_tensor(normal(rng, 3, 4), stop_gradient=False) for _ in range(2))
    [gradient] = paddle.grad(
        ops.linear(x, weight).square().sum() + x.square().sum(), x, create_graph=True
    )
    with pytest.raises(Exception, match="no second derivatives"):
        gradient.square().sum().backward()


def test_under_no_grad_a_decode_loop_on_parameters_needs_no_gradient():
    weight = paddle.create_parameter([24, 8], "float32")
    caches = [paddle.zeros([1, 1, ops.CACHE_BLOCK_TOKENS, 8]) for _ in range(2)]
    x, table, starts = paddle.ones([1, 8]), paddle.to_tensor([[0]]), paddle.to_tensor([0, 1])
    with paddle.no_grad():
        for length in (1, 2, 3):
            qkv = ops.linear(x, weight)
            x = ops.paged_attention(qkv, *caches, table, starts, paddle.to_tensor([length]))
            assert all(each.stop_gradient for each in (qkv, x, *caches))
    assert not weight.stop_gradient and not ops.linear(x, weight).stop_gradient
