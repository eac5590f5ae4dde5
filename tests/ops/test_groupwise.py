"""The groupwise formats beyond their reference cases, and error feedback."""

from dataclasses import replace

import numpy as np
import pytest

from paddle_moe import ops
from paddle_moe.ops import reference
from paddle_moe.ops.device import Device
from paddle_moe.ops.exact_formats import QuantizedPart, exact_format, pack_arguments
from paddle_moe.ops.paddle_target import PaddleTarget
from paddle_moe.ops.quantized_rows import Encoding, QuantizedRows, level_values
from paddle_moe.ops.reference.cases import Check
from paddle_moe.ops.reference.groupwise import GROUPWISE_FORMATS, random_groupwise
from tests.support.tensors import assert_close, matrices, normal, run, tensor

pytestmark = pytest.mark.usefixtures("backend")

Q4_K = Encoding(range(16), 32, "float16", 8, "int8", "minimums")
Q6_K = Encoding(range(-32, 32), 16, "float16", 16, "int8")
Q8_0 = Encoding(range(-128, 128), 32, "float16")
IQ4_NL = Encoding("iq4_nl", 32, "float16")
GPTQ = Encoding(range(-8, 8), 128, "bfloat16", offsets="zero_points")


def random_stack(kind, shape, activations="float"):
    """A packed stack, each matrix of which is written in two parts, and its values."""
    check, stack, values = Check(PaddleTarget(Device.named(None)), "float32"), None, []
    for index in range(shape[0]):
        format, arguments, matrix = random_groupwise(check, kind, *shape[1:])
        stack = stack or ops.PackedWeight(shape, f"{format},activations={activations}")
        for part in (slice(5, None), slice(0, 5)):
            given = {n: tensor(a if n == "order" else a[part]) for n, a in arguments.items()}
            stack.write_rows(first_row=index * shape[1] + part.start, **given)
        values.append(matrix)
    return stack, np.stack(values)


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "NVFP4", "act-order"])
def test_experts_and_heads(rng, kind):
    (gate_up, first), (down, second) = (random_stack(kind, s) for s in ((3, 72, 50), (3, 50, 36)))
    x, weights = normal(rng, 21, 50), rng.random((21, 2), np.float32)
    ids = np.argsort(rng.random((21, 3)))[:, :2].astype(np.int32)
    expected = reference.fused_moe(x, weights, ids, first, second)
    assert_close(run("fused_moe", x, weights, ids, gate_up, down), expected)
    heads = normal(rng, 7, 3 * 50)
    assert_close(run("head_linear", heads, gate_up), reference.head_linear(heads, first))
    offsets, tokens = np.int32([0, 2, 2, 5]), np.int32([20, 0, 3, 3, 9, -1])
    expected = reference.grouped_matmul(x, first, offsets, tokens)
    assert_close(run("grouped_matmul", x, gate_up, offsets, tokens), expected)
    with pytest.raises(ValueError, match="row_tokens"):
        run("grouped_matmul", x, gate_up, offsets, tokens + 1)
        ops.synchronize()


@pytest.mark.cpu_only
@pytest.mark.parametrize("kind", GROUPWISE_FORMATS)
def test_int8_activations_are_rounded_by_step_and_alike_in_any_batch(rng, kind):
    packed, [values] = random_stack(kind, (1, 70, 2200), "int8")
    x = normal(rng, 23, 2200) * np.exp(normal(rng, 23, 1))
    x[1, :32] *= 1000
    whole, expected = run("linear", x, packed), reference.linear(x, values)
    # Rounding to 255 levels of about 5 standard deviations is an error of 0.6%.
    errors = np.std(whole - expected, 1) / np.std(expected, 1)
    assert errors.min() > 0.002 and errors.max() < 0.012
    for rows in range(1, 8):
        np.testing.assert_array_equal(run("linear", x[:rows], packed), whole[:rows])
    x[0, 5] = np.inf
    spoiled = run("linear", x, packed)
    assert np.isnan(spoiled[0]).all() and (spoiled[1:] == whole[1:]).all()


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("codes", "levels"),
    [
        *((f"uint{bits}", {2**bits - 1: 2**bits - 1, 0: 0}) for bits in (4, 5, 6, 8)),
        ("e2m1", {7: 12, 15: -12}),
    ],
)
@pytest.mark.parametrize("rows", [1, 9])
def test_the_largest_products_do_not_saturate(codes, levels, rows):
    packed = ops.PackedWeight((2, 64), f"groupwise:codes={codes},group=64,activations=int8")
    given = np.uint8(list(levels))[:, None].repeat(64, 1)
    packed.write_rows(tensor(given), 0, tensor(np.ones((2, 1), np.float32)))
    for x in (127, -127):
        out = run("linear", np.full((rows, 64), x, np.float32), packed)
        assert out.tolist() == [[64 * level * x for level in levels.values()]] * rows


def random_rows(rng, encoding, columns):
    groups = -(-columns // encoding.group)
    blocks, levels = -(-groups // encoding.groups_per_block), level_values(encoding.levels)
    small = iter(rng.integers(-7, 8, (2, 9, groups), np.int8))
    scales = normal(rng, 2, 9, blocks, dtype=encoding.scale_dtype, scale=0.005 / levels.max())
    rows = QuantizedRows(
        encoding, rng.integers(len(levels), size=(9, columns), dtype="u1"), scales[0]
    )
    if encoding.multipliers:
        rows = replace(rows, multipliers=next(small))
    if encoding.offsets == "minimums":
        return replace(rows, minimums=scales[1], minimum_multipliers=next(small))
    return replace(rows, zero_points=next(small)) if encoding.offsets else rows


@pytest.mark.parametrize(
    ("encodings", "columns", "most_bits"),
    [
        ([Q4_K], range(1024), 4.63),
        ([Q4_K], range(64, 1088), 5),
        ([Q4_K], range(20, 1044), 6.1),
        ([Q4_K, Q6_K], range(1024), 7.13),
        ([Q4_K, Q8_0], range(1024), 9.5),
        ([IQ4_NL, Q6_K], range(1024), 9),
        ([GPTQ], range(1024), 4.19),
        ([GPTQ], range(130, 150), 8),
        ([GPTQ, Q8_0], range(1024), 9.25),
    ],
    ids=str,
)
def test_one_format_holds_shards_and_mixtures(rng, encodings, columns, most_bits):
    all_rows = [random_rows(rng, encoding, 1280).select_columns(columns) for encoding in encodings]
    parts = [QuantizedPart.of(rows.encoding, rows.column_groups) for rows in all_rows]
    format = exact_format(parts, len(columns), "float")
    packed = ops.PackedWeight((9 * len(parts), len(columns)), format)
    for index, rows in enumerate(all_rows):
        arguments = {name: tensor(array) for name, array in pack_arguments(rows, format).items()}
        packed.write_rows(first_row=9 * index, **arguments)
    x, values = normal(rng, 3, len(columns)), np.concatenate([r.dequantize() for r in all_rows])
    assert_close(run("linear", x, packed), reference.linear(x, values))
    if not Device.named(None).is_gpu:
        size = ops.PackedWeight.size((6400, len(columns)), format, Device.named(None))
        assert 8 * size / 6400 / len(columns) <= most_bits


@pytest.mark.cpu_only
def test_parts_with_different_orders_have_no_common_format(rng):
    parts = [QuantizedPart.of(GPTQ, rng.permutation(256) // 128) for _ in range(2)]
    assert exact_format(parts[:1], 256, "float") and not exact_format(parts, 256, "float")


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ("codes=uint3,group=32", "codes must be one of"),
        ("codes=uint4", "group must be a multiple of 16"),
        ("group=24", "group must be a multiple of 16"),
        ("group=32,block=48", "block a multiple of group"),
        ("group=-32", "group must be a count"),
        ("group=32,slots=999999984", "slots must be"),
        ("group=32,offsets=minimums", "16-bit scales"),
        ("codes=e2m1,group=32,offsets=zero_points", "e2m1 has no offsets"),
        ("group=32,colour=3", "colour"),
    ],
)
def test_a_bad_format(parameters, message):
    with pytest.raises(ValueError, match=message):
        ops.PackedWeight((4, 64), f"groupwise:{parameters}")


@pytest.mark.parametrize(
    ("missing", "message"),
    [("scales", "shape|scales must"), ("group_bytes", "1 group_bytes"), ("order", "order must")],
)
def test_an_array_that_is_missing_or_short(missing, message):
    check = Check(PaddleTarget(Device.named(None)), "float32")
    format, arrays, _ = random_groupwise(check, "act-order", 4, 64)
    packed, arguments = ops.PackedWeight((4, 64), format), {n: tensor(a) for n, a in arrays.items()}
    with pytest.raises(ValueError, match=message):
        packed.write_rows(**arguments | {missing: None})
    with pytest.raises(ValueError, match=f"{missing} must have shape"):
        packed.write_rows(**arguments | {missing: tensor(arrays[missing][..., 1:].copy())})


@pytest.mark.parametrize("format", ["weight_only_int4", "a8w4"])
def test_error_feedback_rounds_each_input_to_its_corrected_value(rng, format):
    if Device.named(None).is_gpu:
        with pytest.raises(ValueError, match="CPU only"):
            packed = ops.PackedWeight((1, 64), format)
            packed.write_rows(tensor(normal(rng, 1, 64)), feedback=tensor(normal(rng, 64, 64)))
        return
    weight, feedback = matrices(rng, 21, 128), np.tril(normal(rng, 128, 128, scale=0.12), -1)
    packed = ops.PackedWeight(weight.shape, format)
    packed.write_rows(tensor(weight), feedback=tensor(feedback))
    rounded = reference.unpack_int4(packed.data.numpy(), weight.shape, format, on_gpu=False)
    errors = (reference.hadamard_rotation(weight) if format == "a8w4" else weight) - rounded
    # What is left after the correction is one plain rounding, and the errors themselves are more.
    assert np.std(errors + errors @ feedback.T) < 0.085 * 128**-0.5 < np.std(errors)
