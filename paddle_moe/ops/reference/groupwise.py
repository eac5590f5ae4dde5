"""Cases for the groupwise formats, and for packing rows that are quantised already."""

from typing import Any

import numpy as np

from paddle_moe.ops.reference.cases import Check, case
from paddle_moe.ops.reference.dense import embedding, linear
from paddle_moe.ops.reference.formats import dequantize_fp8
from paddle_moe.ops.reference.numerics import Array

_FP4 = [0, 1, 2, 3, 4, 6, 8, 12]
_TABLES = {
    "e2m1": [*_FP4, *(-level for level in _FP4)],
    "iq4_nl": [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113],
}
# The formats of the checkpoints that they are named after.
GROUPWISE_FORMATS = {
    "Q4_0": "codes=uint4,bias=8,group=32,scales=float16",
    "Q8_0": "codes=uint8,bias=128,group=32,scales=float16",
    "Q4_K": "codes=uint4,group=32,block=256,scales=float16,multipliers=int8,offsets=minimums",
    "Q5_K": "codes=uint5,group=32,block=64,scales=float16,multipliers=int8,offsets=minimums",
    "Q6_K": "codes=uint6,bias=32,group=16,block=256,scales=float16,multipliers=int8",
    "IQ4_XS": "codes=iq4_nl,group=32,block=256,scales=float16,multipliers=int8",
    "MXFP4": "codes=e2m1,group=32,scales=bfloat16",
    "NVFP4": "codes=e2m1,group=16,block=4096,scales=float32,multipliers=e4m3",
    "AWQ": "codes=uint4,bias=8,group=128,scales=bfloat16,offsets=zero_points",
    "8-bit GPTQ": "codes=uint8,bias=128,group=48,scales=float32,offsets=zero_points",
    "act-order": "codes=uint4,bias=8,group=32,scales=float16,offsets=zero_points,slots=",
}


def random_groupwise(
    check: Check, kind: str, outputs: int, inputs: int
) -> tuple[str, dict[str, Array], Array]:
    """Returns a format, the arguments of `write_rows` for a random matrix, and its values."""
    rng, parameters, count = check.rng, GROUPWISE_FORMATS[kind], inputs
    arguments: dict[str, Array] = {}
    if parameters.endswith("slots="):
        count = inputs // 16 * 16 + 32
        parameters += str(count)
        slots = np.where(np.arange(count) < inputs, np.arange(count), -1)
        arguments["order"] = rng.permutation(slots).astype(np.int32)
    given: dict[str, Any] = dict(pair.split("=") for pair in parameters.split(","))
    groups = np.arange(count) // int(given["group"])
    blocks = np.arange(count) // int(given.get("block", given["group"]))
    table = _TABLES.get(given["codes"])
    levels = np.array(table or np.arange(2 ** int(given["codes"][4:])) - int(given.get("bias", 0)))
    codes = rng.integers(len(levels), size=(outputs, count), dtype=np.uint8)
    shape = outputs, groups[-1] + 1
    small, multipliers = rng.integers(-8, 8, shape).astype(np.int8), np.ones(shape)
    fields: list[Array] = []
    if given.get("multipliers") == "int8":
        fields.append(rng.integers(-128, 128, shape).astype(np.int8))
        multipliers = fields[0].astype(float)
    elif given.get("multipliers"):
        fields.append(rng.integers(0x7F, size=shape, dtype=np.uint8))
        multipliers = dequantize_fp8(fields[0], np.ones(outputs))
    size = 1 / (np.abs(levels).max() * np.abs(multipliers.astype(float)).max() * inputs**0.5)
    floats: list[Array] = [
        check.normal(outputs, int(blocks[-1]) + 1, scale=scale, dtype=given["scales"]).values
        for scale in (size, 0.1 / inputs**0.5)[: 1 + (given.get("offsets") == "minimums")]
    ]
    steps = floats[0].astype(float)[:, blocks] * multipliers[:, groups]
    values = steps * levels[codes]
    if "offsets" in given:
        fields.append(small)
        values -= small[:, groups] * (floats[1].astype(float)[:, blocks] if floats[1:] else steps)
    if fields:
        as_bytes = [field.view(np.uint8) for field in fields]
        arguments["group_bytes"] = np.stack(as_bytes, -1).reshape(outputs, -1)
    if "order" in arguments:
        values = values[:, np.argsort(arguments["order"])[-inputs:]]
    scales = np.stack(floats, -1).reshape(outputs, -1).astype(np.float32)
    return f"groupwise:{parameters}", arguments | {"rows": codes, "scales": scales}, values


@case("groupwise {}", *((kind,) for kind in GROUPWISE_FORMATS))
def _check_groupwise(check: Check, kind: str) -> None:
    ops = check.target.ops
    for rows, outputs, inputs in ((3, 76, 328), (70, 40, 72), (2, 20, 1096)):
        format, arguments, values = random_groupwise(check, kind, outputs, inputs)
        # Integers with a 127 in every 16 are not changed by rounding to int8.
        integers = check.rng.integers(-127, 128, (rows, inputs))
        integers[:, ::16] = 127
        x = check.rounded(integers / 128)
        for activations in ("float", "int8")[: 2 - (check.target.is_gpu or "order" in arguments)]:
            packed = ops.PackedWeight((outputs, inputs), f"{format},activations={activations}")
            packed.write_rows(**{name: check.upload(array) for name, array in arguments.items()})
            actual = ops.linear(check.upload(x), packed)
            check.compare("quantized linear", actual, linear(x.values, values))
        if "order" not in arguments:
            ids = np.array([outputs - 1, 0, 17], np.int32)
            check.compare(
                "embedding", ops.embedding(check.upload(ids), packed), embedding(ids, values)
            )


@case("fp8 weights")
def _check_fp8_weights(check: Check) -> None:
    for format, group, rows, outputs, inputs in (
        ("fp8", 128, 3, 76, 328),
        ("fp8_by_64", 64, 20, 12, 1096),
    ):
        codes = check.rng.integers(0x7F, size=(outputs, inputs), dtype=np.uint8)
        codes |= check.rng.integers(2, size=codes.shape, dtype=np.uint8) << 7
        scales = check.rng.uniform(0.002, 0.01, (outputs, -(-inputs // group))) / inputs**0.5
        packed = check.target.ops.PackedWeight((outputs, inputs), format)
        packed.write_rows(check.upload(codes), scales=check.upload(scales.astype(np.float32)))
        values = dequantize_fp8(codes, np.ones(outputs)) * scales.repeat(group, 1)[:, :inputs]
        x = check.normal(rows, inputs)
        actual = check.target.ops.linear(check.upload(x), packed)
        check.compare("quantized linear", actual, linear(x.values, values))
