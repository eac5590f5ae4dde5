"""The weight formats beyond a8w8, FP8, and the 8-bit caches."""

import ml_dtypes
import numpy as np
import pytest

from paddle_moe import ops
from paddle_moe.ops import reference
from paddle_moe.ops.device import Device
from tests.ops.test_attention import (
    RAGGED_LENGTHS,
    Latent,
    Paged,
    ragged_steps,
    use_quantized_caches,
)
from tests.support import a8w8
from tests.support.tensors import assert_close, away_from_ties, matrices, normal, run, tensor

pytestmark = pytest.mark.usefixtures("backend")

SHAPES = [
    (0, 8, 8),
    (1, 1, 1),
    (2, 130, 7),
    (5, 63, 129),
    (17, 70, 100),
    (100, 65, 64),
    (7, 9, 3711),
]
FP8 = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}


def unpacked(packed):
    """Decodes a 4-bit weight in NumPy, without any kernel."""
    on_gpu = Device.named(None).is_gpu
    return reference.unpack_int4(packed.data.numpy(), packed.shape, packed.format, on_gpu)


@pytest.mark.parametrize(("rows", "outputs", "inputs"), SHAPES)
def test_weight_only_int8(rng, rows, outputs, inputs):
    codes, scales = rng.integers(-126, 127, (outputs, inputs)), rng.uniform(1, 2, (outputs, 1))
    codes[:, 0], scales = 127, scales / 127 / inputs**0.5
    weight = ((codes + rng.uniform(-0.49, 0.49, codes.shape) * (codes != 127)) * scales).astype(
        np.float32
    )
    x, packed = normal(rng, rows, inputs), ops.pack(tensor(weight), "weight_only_int8")
    assert_close(run("linear", x, packed), reference.linear(x, codes * scales))
    assert_close(run("embedding", np.arange(outputs), packed), codes * scales)


@pytest.mark.cpu_only
def test_an_a8w8_table_gives_its_rows_unrotated(rng):
    table = away_from_ties(rng, 70, 100)
    codes, scales = a8w8.quantize(table)
    expected = reference.hadamard_rotation(np.rint(codes) * scales)[:, :100]
    assert_close(run("embedding", np.arange(70), ops.pack(tensor(table), "a8w8")), expected)


@pytest.mark.parametrize(("rows", "outputs", "inputs"), SHAPES)
def test_weight_only_int4_multiplies_by_the_weight_that_its_bytes_encode(
    rng, rows, outputs, inputs
):
    weight, x = matrices(rng, outputs, inputs), normal(rng, rows, inputs)
    packed = ops.pack(tensor(weight), "weight_only_int4")
    assert np.sqrt(np.mean((unpacked(packed) - weight) ** 2)) < 0.08 * inputs**-0.5
    assert_close(run("linear", x, packed), reference.linear(x, unpacked(packed)))


@pytest.mark.cpu_only
@pytest.mark.parametrize("quant_type", ["a8w4", "weight_only_int4"])
@pytest.mark.parametrize(("rows", "inputs"), [(1, 64), (6, 192), (101, 128), (3, 3712)])
def test_4_bits_on_cpu_with_up_to_several_passes_over_the_inputs(rng, quant_type, rows, inputs):
    weight, x = matrices(rng, 70, inputs), away_from_ties(rng, rows, inputs)
    packed, seen = ops.pack(tensor(weight), quant_type), x
    if quant_type == "a8w4":
        codes, scales = a8w8.quantize(x)
        weight, seen = reference.hadamard_rotation(weight), np.rint(codes) * scales
    assert np.std(unpacked(packed) - weight) < 0.075 * inputs**-0.5
    assert_close(run("linear", x, packed), reference.linear(seen, unpacked(packed)))


@pytest.mark.parametrize("kind", ["normal", "heavy tails", "outlier", "positive", "constant"])
def test_4_bits_lose_less_than_blocks_of_32_with_one_scale(rng, kind):
    weight = {
        "heavy tails": rng.standard_t(3, (40, 256)),
        "positive": rng.uniform(0, 1, (40, 256)),
        "constant": np.ones((40, 256)) * rng.standard_normal((40, 1)),
    }.get(kind, rng.standard_normal((40, 256))).astype(np.float32)
    weight[:, 0] *= 300 if kind == "outlier" else 1
    blocks = weight.reshape(-1, 32)
    steps = np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1) / -8
    plain = (np.clip(np.rint(blocks / steps), -8, 7) * steps).reshape(weight.shape)
    packed = ops.pack(tensor(weight), "weight_only_int4")
    ours, theirs = (np.mean((w - weight)[:, 32:] ** 2) for w in (unpacked(packed), plain))
    assert ours < 0.8 * theirs + 1e-4
    assert (
        ops.PackedWeight.size((512, 1024), packed.format, Device.named(None)) < 512 * 1024 * 4.7 / 8
    )


@pytest.mark.parametrize(("format", "group"), [("fp8", 128), ("fp8_by_64", 64)])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), SHAPES)
def test_fp8_weights(rng, format, group, rows, outputs, inputs):
    codes = rng.choice(np.setdiff1d(range(256), [127, 255]), (outputs, inputs)).astype(np.uint8)
    scales = (
        rng.uniform(0.002, 0.01, (outputs, -(-inputs // group))).astype(np.float32) / inputs**0.5
    )
    packed, x = ops.PackedWeight((outputs, inputs), format), normal(rng, rows, inputs)
    for part in (slice(outputs // 2, None), slice(0, outputs // 2)):
        packed.write_rows(tensor(codes[part]), part.start, tensor(scales[part]))
    weight = codes.view(FP8["e4m3"]).astype(float) * scales.repeat(group, 1)[:, :inputs]
    assert_close(run("linear", x, packed), reference.linear(x, weight))
    codes[0, -1] = 255
    packed.write_rows(tensor(codes[:1]), 0, tensor(scales[:1]))
    assert np.isnan(run("linear", x, packed)[:, 0]).all()


@pytest.mark.parametrize(
    "api", [run, lambda op, *a: getattr(reference, op)(*a)], ids=["op", "numpy"]
)
@pytest.mark.parametrize("format", FP8)
def test_fp8_equals_ml_dtypes_on_every_code_and_tie(format, api):
    codes, one = np.arange(256, dtype=np.uint8)[None], np.ones(1, np.float32)
    values = codes.view(FP8[format]).astype(np.float32)
    decoded = api("dequantize_fp8", codes, one, format)
    np.testing.assert_array_equal(decoded, values)
    assert np.signbit(decoded[0, 128])
    finite = np.unique(values[np.isfinite(values)])
    ties = (finite[1:] + finite[:-1]) / 2
    near = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    beyond = np.float32([-0.0, 1e-42, 465, 6e4, -1e30, np.inf, -np.inf, np.nan])
    x = np.concatenate([finite, ties, *near, beyond])[None]
    expected = np.clip(x, finite[0], finite[-1]).astype(FP8[format]).view(np.uint8)
    np.testing.assert_array_equal(api("quantize_fp8", x, one, format)[0], expected)


def test_fp8_scales_by_row_or_by_one_number(rng):
    x = normal(rng, 2, 3, 50)
    x[0, 0], x[0, 1, 0] = 0, np.inf
    codes, scales = run("quantize_fp8", x)
    assert scales[0, 0] == 1 and (codes[1] % 128).max(-1).tolist() == [0x7E] * 3
    np.testing.assert_allclose(
        run("dequantize_fp8", codes, scales)[..., 1:], x[..., 1:], rtol=2**-4, atol=1e-4
    )
    codes, scales = run("quantize_fp8", np.float32([[3, -6]]), 0.5, "e5m2")
    assert run("dequantize_fp8", codes, 0.5, "e5m2", dtype="bfloat16").tolist() == [[3, -6]]


def make_exactly_cacheable(keys, head_dim, frequencies, latent_dim=0):
    rope = reference.rope_table(np.arange(len(keys)), frequencies)
    heads = keys.reshape(len(keys), -1, head_dim)
    keys[:] = reference.exactly_cacheable_keys(heads, rope, latent_dim).reshape(keys.shape)


@pytest.mark.parametrize("types", [("int8", "int8"), ("float32", "uint8")], ids=str)
@pytest.mark.parametrize("heads", [(3, 1, 64, 64), (2, 2, 22, 9)])
def test_8_bit_caches_with_rope_in_ragged_batches(rng, heads, types):
    paged, (_, kv_heads, qk_dim, v_dim) = Paged(rng, heads, RAGGED_LENGTHS), heads
    use_quantized_caches(paged, types)
    for qkv in paged.qkv:  # rounded beforehand, so that float32 and float64 meet no tie
        _, k, v = np.hsplit(qkv, [-kv_heads * (qk_dim + v_dim), -kv_heads * v_dim])
        v[:] = reference.as_cached(v.reshape(-1, v_dim), types[1]).reshape(v.shape)
        if types[0] == "int8":
            make_exactly_cacheable(k, qk_dim, paged.frequencies)
    ragged_steps(paged, window=300, sinks=np.arange(heads[0], dtype=np.float32))


def test_an_int8_latent_cache_with_rope(rng):
    paged = Latent(rng, 2, 24, 8, RAGGED_LENGTHS, "float32")
    use_quantized_caches(paged, ["int8"])
    for qkv in paged.qkv:
        make_exactly_cacheable(qkv[:, -32:], 32, paged.frequencies, 24)
    ragged_steps(paged)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_values_are_rounded_to_the_nearest_code_and_infinity_spoils_one_sequence(rng, dtype):
    paged = Paged(rng, (1, 1, 8, 100), [1, 1])
    use_quantized_caches(paged, ["int8", dtype])
    paged.qkv[1][0, -1] = np.inf
    out = paged.step([1, 1], compare=False)
    assert_close(out[0], reference.as_cached(paged.qkv[0][0, -100:], dtype))
    assert np.isnan(out[1]).all()


def test_int8_keys_with_one_channel_near_500(rng):
    paged = Paged(rng, (1, 1, 64, 64), [200], rotated=0)
    use_quantized_caches(paged, ["int8", "float32"])
    qkv = paged.qkv[0]
    qkv[:, 3], qkv[:, 64 + 3] = 0, 500 + qkv[:, 64 + 3]
    exact = reference.attention(*(part[None, :, None] for part in np.hsplit(qkv, 3)))[0, :, 0]
    assert np.std(paged.step([200], compare=False) - exact) < 0.15 * exact.std()
