"""Checks of every op against its reference, for `paddle-moe doctor` and tools/gpu_check.py.

Between them they reach every GPU kernel and tile shape. They need NumPy alone.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from paddle_moe.formats import cache_row_width
from paddle_moe.ops import reference

_BLOCK_TOKENS = 64
_EPSILON = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
# A GPU's matrix instructions take 16-bit operands, so these ops round on the way too.
ROUNDS_INSIDE = (
    "attention",
    "paged_attention",
    "latent_attention",
    "fused_moe",
    "quantized linear",
)


class Target(Protocol):
    """A device, with functions named and called like paddle_moe.ops."""

    ops: Any

    def upload(self, array: np.ndarray, dtype: str) -> Any:
        """bfloat16 comes as float32 values that it holds exactly."""

    def download(self, tensor: Any) -> tuple[np.ndarray, str]:
        """The values and the name of their type."""


class Typed(NamedTuple):
    values: np.ndarray
    dtype: str


def tolerances(dtype: str, rounds_inside: bool) -> dict[str, float]:
    """For results near 1: float32 sums, one rounding at the end, and perhaps a few before it."""
    inside = 4 * _EPSILON[dtype] if rounds_inside and dtype != "float32" else 0
    return {"rtol": 2e-5 + _EPSILON[dtype] / 2, "atol": 2e-5 + inside}


class Check:
    def __init__(self, target: Target, dtype: str) -> None:
        self.target, self.dtype = target, dtype
        self.rng = np.random.default_rng(0)

    def normal(self, *shape: int, scale: float = 1.0, dtype: str | None = None) -> Typed:
        values = self.rng.standard_normal(shape, np.float32) * np.float32(scale)
        dtype = dtype or self.dtype
        if dtype == "bfloat16":
            return Typed((values.view(np.uint32) & 0xFFFF0000).view(np.float32), dtype)
        return Typed(values.astype(dtype), dtype)

    def weight(self, *shape: int) -> Typed:
        return self.normal(*shape, scale=shape[-1] ** -0.5)

    def upload(self, value: Any) -> Any:
        if isinstance(value, Typed):
            return self.target.upload(*value)
        return (
            self.target.upload(value, value.dtype.name) if isinstance(value, np.ndarray) else value
        )

    def compare(self, op: str, actual: Any, expected: Any) -> list[np.ndarray]:
        if not isinstance(expected, tuple):
            actual, expected = [actual], [expected]
        results = []
        for tensor, wanted in zip(actual, expected, strict=True):
            values, dtype = self.target.download(tensor)
            if values.shape != wanted.shape:
                raise AssertionError(f"shape {values.shape} instead of {wanted.shape}")
            limits = (
                tolerances(dtype, op in ROUNDS_INSIDE)
                if dtype in _EPSILON
                else {"rtol": 0, "atol": 0}
            )
            wrong = ~(
                np.abs(values - wanted.astype(float))
                <= limits["atol"] + limits["rtol"] * np.abs(wanted)
            )
            if wrong.any():
                first = tuple(map(int, np.argwhere(wrong)[0]))
                raise AssertionError(
                    f"{wrong.sum()} of {wrong.size} values are wrong; "
                    f"at {first}, {values[first]} should be {wanted[first]}"
                )
            results.append(values)
        return results

    def __call__(self, op: str, *arguments: Any, **options: Any) -> list[np.ndarray]:
        """Runs the op and its reference, and returns the op's results."""

        def apply(api: Any, convert: Callable[[Any], Any]) -> Any:
            return getattr(api, op)(
                *map(convert, arguments), **{name: convert(v) for name, v in options.items()}
            )

        expected = apply(
            reference, lambda value: value.values if isinstance(value, Typed) else value
        )
        return self.compare(op, apply(self.target.ops, self.upload), expected)


def _linear(rows: int, outputs: int, inputs: int, check: Check) -> None:
    x, weight = check.normal(rows, inputs), check.weight(outputs, inputs)
    check("linear", x, weight)
    check(
        "linear", x, weight, check.normal(outputs, dtype="float32"), activation="silu", gated=True
    )


def _quantized_linear(quant_type: str, check: Check) -> None:
    """The product is checked against what packing made of the weights, and that against them."""
    for rows, outputs, inputs in ((3, 76, 328), (140, 76, 72), (1290, 1160, 40), (20, 30, 35)):
        x, weight = check.normal(rows, inputs), check.weight(outputs, inputs)
        packed = check.target.ops.pack(check.upload(weight), quant_type)
        identity = check.upload(np.eye(inputs, dtype=np.float32))
        kept = check.target.download(check.target.ops.linear(identity, packed))[0].T
        loss = np.std(kept - weight.values) * inputs**0.5
        if not loss < (0.08 if quant_type.endswith("4") else 0.01):
            raise AssertionError(f"packing changed the weights by {loss:.1%}")
        actual = check.target.ops.linear(check.upload(x), packed)
        check.compare("quantized linear", actual, reference.linear(x.values, kept))


def _fp8(check: Check) -> None:
    for format, width in (("e4m3", 264), ("e5m2", 37)):
        codes, scales = check("quantize_fp8", check.normal(9, width), None, format)
        check("dequantize_fp8", codes, scales, format)


def _head_linear(check: Check) -> None:
    for tokens, heads, outputs, inputs in ((3, 5, 40, 24), (70, 3, 72, 40), (140, 24, 136, 16)):
        check(
            "head_linear",
            check.normal(tokens, heads * inputs),
            check.weight(heads, outputs, inputs),
        )


def _rowwise(check: Check) -> None:
    for width in (77, 4104):
        x, weight = check.normal(3, width), check.normal(width, dtype="float32")
        check("rms_norm", x, weight)
        check("rms_norm", x, weight, residual=check.normal(3, width), x_scale=0.22)
        check("embedding", np.array([2, 0, 2], np.int32), x, scale=12.0)
        check("embedding", np.array([4, 5, 7, 8], np.int32), x, first_id=5, vocabulary=9)
        head_weights = (check.normal(width // parts, dtype="float32") for parts in (6, 7))
        check("qk_norm", x, *head_weights, 3, 2)
        check("add_shared", x, check.normal(3, width), check.normal(3, 1, dtype="float32"))
    check(
        "rope_table",
        np.array([0, 9, 131071], np.int32),
        np.geomspace(1, 1e-6, 72, dtype=np.float32),
    )


def _route(check: Check) -> None:
    logits, bias = (check.normal(*shape, dtype="float32") for shape in ((9, 160), (160,)))
    check("route", logits, 8)
    check("route", np.zeros((1, 384), np.float32), 8)
    check("route", logits, 6, "sigmoid", True, bias, 2.5, groups=8, top_groups=3, group_top=2)


def _moe(tokens: int, experts: int, hidden: int, width: int, check: Check) -> None:
    x, gate_up, down = (
        check.normal(tokens, hidden),
        check.weight(experts, 2 * width, hidden),
        check.weight(experts, hidden, width),
    )
    weights, ids = reference.route(
        check.rng.standard_normal((tokens, experts + 1)) + np.linspace(0, 3, experts + 1), 2
    )
    weights, ids = weights.astype(np.float32), ids.astype(np.int32)
    expert_map = (np.arange(experts + 1, dtype=np.int32) + 2) % (experts + 1) - 1
    check("fused_moe", x, weights, ids, gate_up, down, expert_map)
    offsets, row_tokens, token_rows = check("dispatch", ids, experts, expert_map)
    counts = np.full(experts + 1, 2**32 - 1)
    on_device = check.upload(counts)
    check.target.ops.tally(check.upload(ids), on_device)
    reference.tally(ids, counts)
    check.compare("tally", on_device, counts)
    check("token_ranks", ids, np.array([[0, 2], [2, 2], [2, 3], [2, experts + 1]], np.int32))
    [rows] = check("grouped_matmul", x, gate_up, offsets, row_tokens)
    check("combine", Typed(rows, check.dtype), weights, token_rows)
    check("transposed_matmul", x, check.weight(experts, hidden, width), offsets, row_tokens)
    small = check.normal(len(rows), width, scale=len(rows) ** -0.5)
    check("grouped_outer", x, small, offsets, row_tokens)
    check(
        "activation_backward",
        Typed(rows, check.dtype),
        small,
        weights.ravel(),
        activation="silu",
        gated=True,
    )


def _round_as_cached(
    rows: list[Typed], caches: list[tuple[int, int]], coded: tuple[str, ...]
) -> None:
    """The keys and values are the last channels of `rows`, taken side by side."""
    whole = np.hstack([row.values for row in rows])
    end = whole.shape[1]
    for index, (heads, width) in reversed(list(enumerate(caches))):
        part, end = whole[:, end - heads * width : end], end - heads * width
        if coded[index].endswith("int8"):
            rotation = 1 if index else math.gcd(width, 64)
            kept = reference.as_cached(part.reshape(-1, width), coded[index], rotation)
            part[:] = kept.reshape(part.shape)
    if rows[0].dtype == "bfloat16":
        whole = ((whole.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)
    for row, part in zip(rows, np.hsplit(whole, [rows[0].values.shape[1]]), strict=False):
        row.values[:] = part


def _paged(
    op: str,
    inputs: list[int],
    caches: list[tuple[int, int]],
    rotated: int,
    check: Check,
    coded: tuple[str, ...] = (),
    **options: Any,
) -> None:
    """`inputs` are the widths of the op's first tensors, and `caches` (heads, width) pairs.

    With `coded` types for the caches, nothing is turned, and the inputs are such as those hold.
    """
    steps = np.array([[63, 150, 1, 0], [1, 130, 1, 2], [1, 1, 1, 1]], np.int32)
    tables = check.rng.permutation(20).reshape(4, 5).astype(np.int32)
    cache_type = "float32" if check.dtype == "float32" else "float16"
    expected_caches = [
        np.full((20, heads, _BLOCK_TOKENS, width), np.nan, cache_type) for heads, width in caches
    ]
    actual_caches = [check.upload(cache) for cache in expected_caches]
    for index, dtype in enumerate(coded):
        *shape, width = expected_caches[index].shape
        filled = np.full((*shape, cache_row_width(width, dtype)), -1).astype(dtype)
        actual_caches[index] = check.upload(filled)
    frequencies = np.geomspace(1, 1e-4, rotated // 2) * (not coded)
    for counts, lengths in zip(steps, steps.cumsum(0, np.int32), strict=True):
        rows = [check.normal(counts.sum(), width) for width in inputs]
        if coded:
            _round_as_cached(rows[2:] or rows, caches, coded)
        positions = np.concatenate(
            [np.arange(end - n, end) for n, end in zip(counts, lengths, strict=True)]
        )
        rope = reference.rope_table(positions, frequencies).astype(np.float32)
        plan = (tables, np.cumsum([0, *counts], dtype=np.int32), lengths)
        actual = getattr(check.target.ops, op)(
            *map(check.upload, rows),
            *actual_caches,
            *map(check.upload, plan),
            rope=check.upload(rope),
            **options,
        )
        expected = getattr(reference, op)(
            *(row.values for row in rows), *expected_caches, *plan, rope=rope, **options
        )
        check.compare(op, actual, expected)


def _paged_attention(
    heads: int, kv_heads: int, width: int, window: int | None, check: Check
) -> None:
    inputs, caches = [(heads + 2 * kv_heads) * width], [(kv_heads, width)] * 2
    _paged("paged_attention", inputs, caches, width, check, window=window)


def _latent_attention(check: Check) -> None:
    _paged("latent_attention", [2 * 512, 2 * 64, 512, 64], [(1, 576)], 64, check)


def _coded_caches(check: Check) -> None:
    first = "float32" if check.dtype == "float32" else "float16"
    for width, coded in ((80, ("int8", "int8")), (128, (first, "uint8"))):
        _paged("paged_attention", [4 * width], [(1, width)] * 2, width, check, coded)
    _paged("latent_attention", [128, 64, 128, 64], [(1, 192)], 64, check, ("int8",))


def _attention(heads: int, width: int, check: Check) -> None:
    k, v = check.normal(2, 140, 1, width), check.normal(2, 140, 1, width - 8)
    for queries, causal in ((1, True), (70, True), (20, False)):
        q = check.normal(2, queries, heads, width)
        check(
            "attention", q, k, v, causal, lengths=np.array([140, 33], np.int32), padding_side="left"
        )


def _sample(check: Check) -> None:
    logits = check.normal(6, 3001, scale=3, dtype="float32")
    check("sample", logits)
    check(
        "sample",
        logits,
        temperature=np.array([0, 0.7, 1, 1.3, 0.9, 1], np.float32),
        top_k=np.array([0, 0, 5, 0, 40, 0], np.int32),
        top_p=np.array([1, 1, 1, 0.6, 0.8, 0.99], np.float32),
        seeds=np.arange(12).reshape(6, 2),
        repetition_penalty=np.full(6, 1.5, np.float32),
        history=np.argsort(-logits.values)[:, :3].astype(np.int32),
    )


class Case(NamedTuple):
    name: str
    dtype: str
    body: Callable[[Check], None]

    def run(self, target: Target) -> None:
        """Raises AssertionError if a result is wrong."""
        self.body(Check(target, self.dtype))

    def __str__(self) -> str:
        return f"{self.name}, {self.dtype}"


def all_cases() -> Iterator[Case]:
    yield Case("route", "float32", _route)
    yield Case("sample", "float32", _sample)
    for dtype in _EPSILON:
        yield Case("ops on single rows", dtype, _rowwise)
        yield Case("head_linear", dtype, _head_linear)
        for shape in ((3, 76, 1320), (140, 76, 328), (1290, 1160, 168), (20, 30, 35)):
            yield Case("linear {} x {} x {}".format(*shape), dtype, partial(_linear, *shape))
        for layer in ((5, 70, 264, 40), (350, 5, 72, 136), (1600, 3, 40, 264)):
            yield Case("MoE of {} tokens, {} experts".format(*layer), dtype, partial(_moe, *layer))
        for heads in ((6, 2, 64, None), (7, 1, 96, 70), (2, 2, 128, None), (2, 1, 256, None)):
            yield Case(
                "paged_attention, {} and {} heads of {}".format(*heads),
                dtype,
                partial(_paged_attention, *heads),
            )
        yield Case("latent_attention", dtype, _latent_attention)
        yield Case("8-bit caches", dtype, _coded_caches)
        yield Case("FP8", dtype, _fp8)
        for quant_type in ("weight_only_int8", "weight_only_int4"):
            yield Case(quant_type, dtype, partial(_quantized_linear, quant_type))
        for head in ((18, 32), (3, 128), (1, 200)):
            yield Case("attention, {} heads of {}".format(*head), dtype, partial(_attention, *head))
