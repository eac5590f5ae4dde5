"""References and cases for the ops of a dense layer."""

import numpy as np

from paddle_moe.ops.reference import numerics
from paddle_moe.ops.reference.cases import Check, case
from paddle_moe.ops.reference.formats import unpack_int4
from paddle_moe.ops.reference.numerics import ACTIVATIONS, Array, as_float64


def linear(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    gated: bool = False,
) -> Array:
    out = as_float64(x) @ as_float64(weight).T + (0 if bias is None else as_float64(bias))
    if not gated:
        return ACTIVATIONS[activation](out)
    gate, up = np.split(out, 2, axis=-1)
    return ACTIVATIONS[activation](gate) * up


@case("linear {} x {} x {}", (3, 76, 1320), (140, 76, 328), (1290, 1160, 168), (20, 30, 35))
def _check_linear(check: Check, rows: int, outputs: int, inputs: int) -> None:
    x, weight = check.normal(rows, inputs), check.weight(outputs, inputs)
    check(linear, x, weight)
    check(linear, x, weight, check.normal(outputs, dtype="float32"), activation="silu", gated=True)


@case("{}", ("weight_only_int8",), ("weight_only_int4",))
def _check_quantized_linear(check: Check, quant_type: str) -> None:
    """Checks the GEMM against the dequantised weight, and that against the original weight."""
    for rows, outputs, inputs in ((3, 76, 328), (140, 76, 72), (1290, 1160, 40), (20, 30, 35)):
        x, weight = check.normal(rows, inputs), check.weight(outputs, inputs)
        packed = check.target.ops.pack(check.upload(weight), quant_type)
        if quant_type.endswith("4"):
            data = check.target.download(packed.data)[0]
            dequantized = unpack_int4(data, (outputs, inputs), quant_type, check.target.is_gpu)
        else:
            identity = check.upload(np.eye(inputs, dtype=np.float32))
            dequantized = check.target.download(check.target.ops.linear(identity, packed))[0].T
        loss = np.std(dequantized - weight.values) * inputs**0.5
        if not loss < (0.08 if quant_type.endswith("4") else 0.01):
            raise AssertionError(f"packing changed the weights by {loss:.1%}")
        actual = check.target.ops.linear(check.upload(x), packed)
        check.compare("quantized linear", actual, linear(x.values, dequantized))


def head_linear(x: Array, weight: Array) -> Array:
    heads = zip(np.split(x, len(weight), axis=-1), weight, strict=True)
    return np.concatenate([linear(*head) for head in heads], axis=-1)


@case("head_linear")
def _check_head_linear(check: Check) -> None:
    for tokens, heads, outputs, inputs in ((3, 5, 40, 24), (70, 3, 72, 40), (140, 24, 136, 16)):
        x = check.normal(tokens, heads * inputs)
        check(head_linear, x, check.weight(heads, outputs, inputs))


def rms_norm(
    x: Array,
    weight: Array,
    epsilon: float = 1e-6,
    *,
    residual: Array | None = None,
    x_scale: float = 1.0,
    sum_scale: float = 1.0,
) -> Array | tuple[Array, Array]:
    summed = as_float64(x) if residual is None else as_float64(residual) + as_float64(x) * x_scale
    summed *= sum_scale
    out = summed / np.sqrt((summed**2).mean(-1, keepdims=True) + epsilon) * as_float64(weight)
    return out if residual is None else (out, summed)


def layer_norm(x: Array, weight: Array, bias: Array, epsilon: float = 1e-6) -> Array:
    centred = as_float64(x) - as_float64(x).mean(-1, keepdims=True)
    return rms_norm(centred, weight, epsilon) + as_float64(bias)


@case("layer_norm")
def _check_layer_norm(check: Check) -> None:
    for width in (1, 128, 1100):
        x = check.rounded(check.rng.standard_normal((9, width)) + 3)
        weight, bias = (check.normal(width, dtype="float32") for _ in range(2))
        check(layer_norm, x, weight, bias, 0.1)


def qk_norm(
    qkv: Array,
    q_weight: Array,
    k_weight: Array,
    heads: int,
    kv_heads: int,
    epsilon: float = 1e-6,
    *,
    v_weight: Array | None = None,
) -> Array:
    weights = [q_weight] * heads + [k_weight] * kv_heads
    weights += [] if v_weight is None else [v_weight] * kv_heads
    *parts, rest = np.split(qkv, np.cumsum([len(weight) for weight in weights]), axis=-1)
    normed = [rms_norm(*pair, epsilon) for pair in zip(parts, weights, strict=True)]
    return np.concatenate([*normed, rest], axis=-1)


def multiply(x: Array, factors: Array, first_column: int = 0, *, sigmoid: bool = False) -> Array:
    columns = as_float64(factors)[:, first_column : first_column + x.shape[1]]
    return as_float64(x) * (numerics.sigmoid(columns) if sigmoid else columns)


def soft_cap(x: Array, cap: float) -> Array:
    return np.where(np.isfinite(x), cap * np.tanh(as_float64(x) / cap), np.nan)


@case("multiply and soft_cap, {} wide", (77,), (4104,))
def _check_elementwise(check: Check, width: int) -> None:
    x = check.normal(3, width)
    check(multiply, x, check.normal(3, width + 11), 5)
    check(multiply, x, check.normal(3, width), sigmoid=True)
    check(soft_cap, x, 1.5)


def embedding(
    ids: Array,
    table: Array,
    *,
    scale: float = 1.0,
    first_id: int = 0,
    vocabulary: int | None = None,
) -> Array:
    in_shard = (ids >= first_id) & (ids < first_id + len(table))
    rows = as_float64(table[np.where(in_shard, ids - first_id, 0)])
    return np.where(in_shard[..., None], rows * scale, 0)


@case("norms and embedding, {} wide", (77,), (4104,))
def _check_rowwise(check: Check, width: int) -> None:
    x, weight = check.normal(3, width), check.normal(width, dtype="float32")
    check(rms_norm, x, weight)
    check(rms_norm, x, weight, residual=check.normal(3, width), x_scale=0.22, sum_scale=0.7)
    check(embedding, np.array([2, 0, 2], np.int32), x, scale=12.0)
    check(embedding, np.array([4, 5, 7, 8], np.int32), x, first_id=5, vocabulary=9)
    q, k, v = (check.normal(width // parts, dtype="float32") for parts in (6, 7, 11))
    check(qk_norm, x, q, k, 3, 2)
    check(qk_norm, x, q, k, 3, 2, v_weight=v)
    check(qk_norm, x, q, k, 6, 0)
