"""Each way to run a GEMM on a GPU, in 16 bits, against NumPy."""

import ctypes

import numpy as np
import pytest

from paddle_moe import ops
from paddle_moe.ops import reference
from paddle_moe.ops.device import Device
from paddle_moe.ops.paddle_target import PaddleTarget
from paddle_moe.ops.reference.cases import Check, all_cases
from tests.emulator import build as emulator
from tests.emulator.device import counting
from tests.ops.test_groupwise import random_stack

pytestmark = pytest.mark.gpu_only


@pytest.fixture(params=["float16", "bfloat16"])
def check(request, backend):
    return Check(PaddleTarget(Device.named(None)), request.param)


@pytest.fixture
def library_calls(backend):
    count = ctypes.CDLL(emulator.library(backend)).emulated_library_calls
    before = count()
    return lambda: count() - before


def routing(check, tokens, experts):
    ids = np.argsort(check.rng.random((tokens, experts)))[:, :2].astype(np.int32)
    return check.rng.random((tokens, 2), np.float32) / 2, ids


@pytest.mark.parametrize(
    "name", ["linear 140", "linear 3 ", "groupwise Q4_K", "fp8 weights", "MoE of 5 "]
)
def test_the_plain_kernels(choose_variants, library_calls, name):
    choose_variants("none")
    case = next(c for c in all_cases() if str(c).startswith(name) and c.dtype == "bfloat16")
    case.run(PaddleTarget(Device.named(None)))
    assert library_calls() == 0


@pytest.mark.parametrize("kind", ["AWQ", "Q4_K", "act-order"])
@pytest.mark.parametrize("tokens", [1, 30])
def test_quantized_experts_and_heads(check, kind, tokens):
    (gate_up, first), (down, second) = (random_stack(kind, s) for s in ((3, 80, 264), (3, 264, 40)))
    x, (weights, ids) = check.normal(tokens, 264), routing(check, tokens, 3)
    biases = {
        name: check.normal(3, size, scale=0.3, dtype="float32").values
        for name, size in (("gate_up_bias", 80), ("down_bias", 264))
    }
    on_card = {name: check.upload(bias) for name, bias in biases.items()}
    actual = ops.fused_moe(*map(check.upload, (x, weights, ids)), gate_up, down, **on_card)
    expected = reference.fused_moe(x.values, weights, ids, first, second, **biases)
    check.compare("fused_moe", actual, expected)
    heads = check.normal(tokens, 3 * 264)
    actual = ops.head_linear(check.upload(heads), gate_up)
    check.compare("quantized linear", actual, reference.head_linear(heads.values, first))


@pytest.mark.parametrize("kind", [None, "AWQ"])
def test_a_split_depth_gives_the_same_bits_each_time_and_a_tail_of_zeros(check, backend, kind):
    x, offsets, tokens = check.normal(9, 2104), np.int32([0, 5, 13]), np.arange(15, dtype="i4") % 9
    if kind:
        weight, values = random_stack(kind, (2, 20, 2104))
    else:
        floats = check.weight(2, 20, 2104)
        weight, values = check.upload(floats), floats.values
    arguments = check.upload(x), weight, check.upload(offsets), check.upload(tokens)
    with counting(backend) as counts:
        first = ops.grouped_matmul(*arguments)
    assert counts.launches == 2
    expected = reference.grouped_matmul(x.values, values, offsets, tokens)
    [result] = check.compare("quantized linear", first, expected)
    assert not result[13:].any()
    assert ops.grouped_matmul(*arguments).numpy().tobytes() == first.numpy().tobytes()


@pytest.mark.parametrize("size", [1e-3, 300])
@pytest.mark.parametrize("quant_type", ["weight_only_int8", "weight_only_int4"])
def test_packed_arithmetic_keeps_small_and_large_weights(check, quant_type, size):
    weight = check.normal(8, 64, scale=size, dtype="float32")
    packed, x = ops.pack(check.upload(weight), quant_type), check.normal(2, 64, scale=1 / size / 8)
    values = ops.linear(check.upload(np.eye(64, dtype=np.float32)), packed).numpy().T
    actual = ops.linear(check.upload(x), packed)
    check.compare("quantized linear", actual, reference.linear(x.values, values))


@pytest.mark.parametrize("behaviour", ["works", "refuses"])
def test_dense_prefill_goes_to_blas_unless_it_refuses(check, library_calls, monkeypatch, behaviour):
    monkeypatch.setenv("EMULATED_BLAS", behaviour)
    x, weight, bias = check.normal(70, 40), check.weight(48, 40), check.normal(48, dtype="float32")
    check(reference.linear, x, weight)
    check(reference.linear, x, weight, bias, activation="silu", gated=True)
    actual = ops.linear(check.upload(x), check.upload(weight), float32_output=True)
    check.compare("linear", actual, reference.linear(x.values, weight.values))
    assert library_calls() == (3 if behaviour == "works" else 0)


@pytest.mark.parametrize("kind", ["Q4_K", "act-order"])
def test_a_long_prefill_dequantizes_for_blas(check, library_calls, kind):
    (packed, [values]), x = random_stack(kind, (1, 16, 72)), check.normal(520, 72)
    actual = ops.linear(check.upload(x), packed)
    check.compare("quantized linear", actual, reference.linear(x.values, values))
    assert library_calls() == 1


@pytest.mark.slow
def test_blas_takes_a_wide_gated_layer_in_chunks(backend, library_calls):
    if backend != "sm_90":
        pytest.skip("the chunks are the same on every card")
    check = Check(PaddleTarget(Device.named(None)), "float16")
    x, weight = check.normal(2100, 8), check.weight(16384, 8)
    check(reference.linear, x, weight, activation="silu", gated=True)
    assert library_calls() == 2


def test_experts_go_to_cutlass_on_hopper(check, backend, library_calls):
    x, (weights, ids) = check.normal(130, 40), routing(check, 130, 4)
    ids[ids == 1] = 0  # leaves an expert with no rows
    gate_up, down = check.weight(4, 48, 40), check.weight(4, 40, 24)
    check(reference.fused_moe, x, weights, ids, gate_up, down)
    first, second = (check.normal(4, size, scale=0.3, dtype="float32") for size in (48, 40))
    biases = {"gate_up_bias": first, "down_bias": second}
    check(reference.fused_moe, x, weights, ids, gate_up, down, **biases)
    offsets, tokens = np.int32([0, 70, 70, 200, 255]), np.arange(260, dtype=np.int32) % 130
    check(reference.grouped_matmul, x, gate_up, offsets, tokens)
    uses_cutlass = backend == "sm_90" and check.dtype == "bfloat16"
    assert library_calls() == 5 * uses_cutlass
    with pytest.raises(ValueError, match="offsets"):
        ops.grouped_matmul(*map(check.upload, (x, gate_up, offsets + 9, tokens)))
        ops.synchronize()
