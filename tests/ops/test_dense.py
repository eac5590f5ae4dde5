import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from paddle_moe import ops
from paddle_moe.formats import QUANT_TYPES
from paddle_moe.ops import reference
from paddle_moe.ops.device import Device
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

# (rows, outputs, inputs), either side of a tile, a panel, a row block and a pass over the depth.
SHAPES = [
    (0, 8, 8),
    (1, 1, 1),
    (1, 64, 64),
    (2, 130, 7),
    (5, 63, 129),
    (17, 192, 100),
    (129, 70, 33),
    (200, 65, 64),
    (7, 80, 2215),
]


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), SHAPES)
def test_linear_is_right_and_the_same_packed_or_plain(rng, rows, outputs, inputs, dtype):
    x, weight = normal(rng, rows, inputs), matrices(rng, outputs, inputs, dtype=dtype)
    plain = check("linear", x, weight)
    np.testing.assert_array_equal(run("linear", x, ops.pack(tensor(weight))), plain)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), SHAPES)
@pytest.mark.cpu_only
def test_a8w8_linear(rng, rows, outputs, inputs, dtype):
    x = away_from_ties(rng, rows, inputs)
    weight = away_from_ties(rng, outputs, inputs, dtype=dtype, scale=inputs**-0.5)
    actual = run("linear", x, ops.pack(tensor(weight), "a8w8"))
    assert_close(actual, a8w8.linear(x, weight))


@pytest.mark.cpu_only
def test_a8w8_withstands_an_outlier_channel(rng):
    x, weight = normal(rng, 9, 512), matrices(rng, 64, 512)
    x[:, 3], weight[:, 3] = 100, 0
    error = run("linear", x, ops.pack(tensor(weight), "a8w8")) - reference.linear(x, weight)
    assert error.std() < 0.05  # 0.23 without the rotation


@pytest.mark.cpu_only
def test_a8w8_sums_do_not_overflow_at_the_widest_input():
    spikes = np.tile(np.eye(1, 64, dtype=np.float32), 2**11)  # every code is 127
    signed = np.concatenate([spikes, -spikes])
    assert_close(
        run("linear", signed, ops.pack(tensor(signed), "a8w8")), reference.linear(signed, signed)
    )


@pytest.mark.cpu_only
@pytest.mark.parametrize("quant_type", [None, *QUANT_TYPES])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_row_that_is_not_finite_stays_so_and_spares_the_others(rng, quant_type, poison):
    x, weight = normal(rng, 5, 70), ops.pack(tensor(matrices(rng, 20, 70)), quant_type)
    x[4] = 0
    clean = run("linear", x, weight)
    x[2, 69] = poison
    out = run("linear", x, weight)
    assert not np.isfinite(out[2]).any()
    assert not out[4].any()
    np.testing.assert_array_equal(np.delete(out, 2, 0), np.delete(clean, 2, 0))


@pytest.mark.parametrize("activation", [None, "silu", "gelu", "gelu_tanh", "relu", "relu2"])
@pytest.mark.parametrize(
    ("outputs", "gated"), [(70, False), (2, True), (128, True), (200, True), (254, True)]
)
def test_linear_with_bias_and_activation(rng, activation, outputs, gated):
    x, weight, bias = normal(rng, 2, 4, 50), matrices(rng, outputs, 50), normal(rng, outputs)
    check("linear", x, weight, bias, activation=activation, gated=gated)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_activations_far_from_zero(activation):
    x = np.float32([-1e12, -1e4, -100, -20, -5, -1e-20, 0, 5, 20, 100, 1e4, 1e12])[:, None]
    check("linear", x, np.ones((1, 1), np.float32), activation=activation)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(1, 14), st.integers(1, 140), st.integers(1, 140), st.sampled_from(FLOAT_TYPES))
def test_linear_of_any_size(rows, outputs, inputs, dtype):
    rng = np.random.default_rng(rows)
    check(
        "linear",
        normal(rng, rows, inputs, dtype=dtype),
        matrices(rng, outputs, inputs, dtype=dtype),
    )


@pytest.mark.parametrize("form", [*FLOAT_TYPES, *QUANT_TYPES])
def test_packing_in_pieces_gives_the_same_bytes(rng, form):
    if form.startswith("a8") and Device.named(None).is_gpu:
        with pytest.raises(ValueError, match=f"for CPU only.*weight_only_int{form[-1]}"):
            ops.PackedWeight((4, 4), form)
        return
    weight = matrices(rng, 3, 70, 45, dtype="float32" if form in QUANT_TYPES else form)
    pieces, rows = ops.PackedWeight(weight.shape, form), weight.reshape(-1, 45)
    for start, end in [(150, 210), (0, 3), (3, 150)]:
        pieces.write_rows(tensor(rows[start:end]), start)
    whole = ops.pack(tensor(weight), form if form in QUANT_TYPES else None)
    np.testing.assert_array_equal(pieces.data.numpy(), whole.data.numpy())


@pytest.mark.parametrize("quant_type", [None, *QUANT_TYPES])
@pytest.mark.cpu_only
def test_packed_bytes_do_not_depend_on_the_isa(rng, quant_type):
    weight = tensor(matrices(rng, 70, 133, dtype="float16"))
    packed = ops.pack(weight, quant_type).data.numpy()
    ops.set_isa("portable")
    np.testing.assert_array_equal(ops.pack(weight, quant_type).data.numpy(), packed)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("shape", [(0, 8), (1,), (3, 77), (2, 150, 64)])
def test_rms_norm(rng, shape, dtype):
    x, residual, weight = (
        normal(rng, *shape, dtype=dtype),
        normal(rng, *shape, dtype=dtype),
        normal(rng, shape[-1], dtype=dtype),
    )
    check("rms_norm", x, weight, 1e-2)
    check("rms_norm", x, weight, residual=residual, x_scale=0.22)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("shape", [(0,), (3, 200)])
def test_embedding(rng, shape, dtype):
    table, ids = normal(rng, 131, 37, dtype=dtype), rng.integers(131, size=shape)
    plain = check("embedding", ids, table, scale=12.0)
    np.testing.assert_array_equal(run("embedding", ids, ops.pack(tensor(table)), scale=12.0), plain)
    np.testing.assert_array_equal(
        run("embedding", ids, table, dtype=dtype), table[ids], strict=True
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_value_is_widened_exactly(dtype):
    table = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(256, 256)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(
            run("embedding", np.arange(256), table), table.astype(np.float32)
        )


def test_strided_inputs(rng):
    x, weight = normal(rng, 40, 6), matrices(rng, 40, 30)
    actual = ops.linear(tensor(x).transpose([1, 0]), tensor(weight).transpose([1, 0])[5:])
    assert_close(actual.numpy(), reference.linear(x.T, weight.T[5:]))


def test_a_result_is_not_overwritten_by_later_calls(rng):
    x, weight = normal(rng, 300, 256), np.ones(256, np.float32)
    view = ops.rms_norm(tensor(x), tensor(weight))[1:]
    for _ in range(3):
        ops.rms_norm(tensor(-x), tensor(weight))
    assert_close(view.numpy(), reference.rms_norm(x, weight)[1:])


@pytest.mark.parametrize("tokens", [0, 1, 200])
def test_head_linear_with_packed_weights(rng, tokens):
    x, weight = normal(rng, tokens, 3 * 21), matrices(rng, 3, 70, 21)
    assert_close(run("head_linear", x, ops.pack(tensor(weight))), reference.head_linear(x, weight))


@pytest.mark.cpu_only
def test_head_linear_in_a8w8_equals_linear_head_by_head(rng):
    x, weight = normal(rng, 200, 3, 21), matrices(rng, 3, 70, 21)
    heads = [run("linear", x[:, h].copy(), ops.pack(tensor(weight[h]), "a8w8")) for h in range(3)]
    together = run("head_linear", x.reshape(200, -1), ops.pack(tensor(weight), "a8w8"))
    np.testing.assert_array_equal(together, np.concatenate(heads, axis=1))


def test_soft_cap_is_accurate_at_every_size_and_shows_an_overflow():
    x = np.geomspace(1e-20, 1e20, 5000, dtype=np.float32)
    x = np.concatenate([x, -x, np.float32([0, np.inf, -np.inf, np.nan])])
    np.testing.assert_allclose(run("soft_cap", x, 30.0), reference.soft_cap(x, 30), rtol=2e-6)
