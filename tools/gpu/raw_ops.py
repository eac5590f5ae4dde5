"""paddle_moe.ops on the back end's C table, without Paddle and without checks of the arguments."""

import ctypes
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from tools.gpu.header import ENUMS, KERNELS, TYPES, Backend


class Array(NamedTuple):
    address: int
    shape: tuple[int, ...]
    dtype: str
    owner: Any


class Memory(Protocol):
    def empty(self, shape: tuple[int, ...], dtype: str) -> Array: ...
    def upload(self, array: np.ndarray, dtype: str) -> Array: ...
    def stream(self) -> int | None: ...


def _dtype(array: Array) -> int:
    return ENUMS["DType"][array.dtype]


def _weight(array: Array) -> Any:
    """A packed one has its format for a dtype."""
    format, packed = array.dtype.replace("_", ""), array.dtype not in ENUMS["DType"]
    return TYPES["Weight"](
        array.address, ENUMS["WeightFormat"][format], packed, *(1, *array.shape)[-3:]
    )


def _activation(name: str | None, gated: bool) -> Any:
    return TYPES["Activation"](ENUMS["Nonlinearity"][(name or "none").replace("_", "")], gated)


def _choice(ids: Array, expert_map: Array | None) -> Any:
    mapping = (expert_map.address, expert_map.shape[0]) if expert_map else (None, 0)
    return TYPES["SelectedExperts"](ids.address, *ids.shape, *mapping)


def _cache(cache: Array) -> Any:
    quant_mode = {"int8": "int8", "uint8": "e4m3"}.get(cache.dtype)
    dtype, width = ("float16", cache.shape[3] - 4) if quant_mode else (cache.dtype, cache.shape[3])
    return TYPES["KvCache"](
        cache.address, ENUMS["DType"][dtype], width, ENUMS["KvQuantMode"][quant_mode or "none"]
    )


def _batch(cache: Array, tables: Array, starts: Array, lengths: Array, rope: Array) -> Any:
    plan = (tables.address, starts.address, lengths.address, *tables.shape)
    return TYPES["PagedBatch"](
        rope.shape[0], cache.shape[0], *plan, rope.address, rope.shape[1] // 2
    )


def _check(message: bytes | None) -> None:
    if message:
        raise ValueError(message.decode())


class RawOps:
    def __init__(self, library: Path, memory: Memory) -> None:
        entry = ctypes.CDLL(str(library)).paddle_moe_gpu_backend
        entry.restype = ctypes.POINTER(Backend)
        self._backend, self._memory, self._empty = entry().contents, memory, memory.empty
        self._runtime = self._backend.runtime.contents
        _check(self._runtime.open(0))

    def describe(self) -> str:
        text = ctypes.create_string_buffer(256)
        _check(self._runtime.describe(text, len(text)))
        return text.value.decode()

    def synchronize(self) -> None:
        _check(self._runtime.synchronize(self._memory.stream()))

    def _launch(self, name: str, *fields: Any) -> None:
        """`fields` are in the order of the kernel's struct."""
        if len(fields) != len(KERNELS[name]._fields_):
            raise TypeError(f"{name} is out of step with kernels.h")
        self._run(name, KERNELS[name](*(f.address if isinstance(f, Array) else f for f in fields)))

    def _run(self, name: str, args: Any) -> None:
        kernel = getattr(self._backend, name)
        workspace = self._empty((kernel.workspace_bytes(ctypes.byref(args)),), "uint8")
        _check(kernel.run(ctypes.byref(args), workspace.address, self._memory.stream()))

    def _packed_bytes(self, format: int, outputs: int, inputs: int) -> int:
        return self._backend.packed_bytes(format, outputs, inputs)

    def pack(self, weight: Array, quant_type: str) -> Array:
        w = _weight(weight._replace(dtype=quant_type))
        size = w.groups * self._packed_bytes(w.format, w.outputs, w.inputs)
        data = self._memory.upload(np.zeros(size, np.uint8), "uint8")
        rows = (weight, _dtype(weight), None, 0, w.groups * w.outputs)
        self._launch("pack", *rows, data, w.format, w.groups, w.outputs, w.inputs)
        return data._replace(shape=weight.shape, dtype=quant_type)

    def quantize_fp8(self, x: Array, scales: Array | None, format: str) -> list[Array]:
        out = [self._empty(x.shape, "uint8"), self._empty(x.shape[:1], "float32")]
        self._launch("to_fp8", _dtype(x), x, scales, *x.shape, ENUMS["Fp8Format"][format], *out)
        return out

    def dequantize_fp8(self, codes: Array, scales: Array, format: str) -> Array:
        out = self._empty(codes.shape, "float32")
        self._launch(
            "from_fp8", codes, scales, *codes.shape, ENUMS["Fp8Format"][format], _dtype(out), out
        )
        return out

    def grouped_matmul(
        self,
        x: Array,
        weight: Array,
        offsets: Array | None,
        row_tokens: Array | None = None,
        bias: Array | None = None,
        *,
        activation: str | None = None,
        gated: bool = False,
    ) -> Array:
        rows = (row_tokens or x).shape[0]
        out = self._empty((rows, weight.shape[-2] // (1 + gated)), x.dtype)
        inputs = (x, x.shape[0], _weight(weight), bias, offsets, row_tokens)
        self._launch(
            "matmul",
            _dtype(x),
            *inputs,
            _activation(activation, gated),
            _dtype(x),
            out,
            rows,
            False,
        )
        return out

    def transposed_matmul(
        self, x: Array, weight: Array, offsets: Array, row_tokens: Array
    ) -> Array:
        w, rows = _weight(weight), row_tokens.shape[0]
        w.outputs, w.inputs, w.transposed = w.inputs, w.outputs, True
        out = self._empty((rows, w.outputs), x.dtype)
        inputs = (x, x.shape[0], w, None, offsets, row_tokens, _activation(None, False))
        self._launch("matmul", _dtype(x), *inputs, _dtype(x), out, rows, False)
        return out

    def grouped_outer(self, left: Array, right: Array, offsets: Array, tokens: Array) -> Array:
        groups, gathered = offsets.shape[0] - 1, TYPES["GatheredRows"]
        sides = (
            gathered(left.address, tokens.address, *left.shape),
            gathered(right.address, None, *right.shape),
        )
        out = self._empty((groups, left.shape[1], right.shape[1]), "float32")
        self._launch("weight_gradient", _dtype(left), *sides, offsets, groups, right.shape[0], out)
        return out

    def activation_backward(
        self, sums: Array, given: Array, weights: Array, *, activation: str, gated: bool
    ) -> list[Array]:
        out = [self._empty(like.shape, like.dtype) for like in (sums, given, weights)]
        kind = _activation(activation, gated)
        self._launch(
            "activation_gradient", _dtype(sums), sums, given, weights, kind, *given.shape, *out
        )
        return out

    def head_linear(self, x: Array, weight: Array) -> Array:
        heads, outputs, _ = weight.shape
        out, rows = self._empty((x.shape[0], heads * outputs), x.dtype), x.shape[0] * heads
        inputs = (x, rows, _weight(weight), None, None, None, _activation(None, False))
        self._launch("matmul", _dtype(x), *inputs, _dtype(x), out, rows, True)
        return out

    def linear(self, x: Array, weight: Array, bias: Array | None = None, **options: Any) -> Array:
        return self.grouped_matmul(x, weight, None, None, bias, **options)

    def rms_norm(
        self, x: Array, weight: Array, *, residual: Array | None = None, x_scale: float = 1.0
    ) -> Any:
        out, total = self._empty(x.shape, x.dtype), residual and self._empty(x.shape, x.dtype)
        self._launch(
            "rms_norm", _dtype(x), x, residual, weight, 1e-6, x_scale, *x.shape, out, total
        )
        return (out, total) if residual else out

    def qk_norm(
        self, qkv: Array, q_weight: Array, k_weight: Array, heads: int, kv_heads: int
    ) -> Array:
        out = self._empty(qkv.shape, qkv.dtype)
        parts = [
            TYPES["HeadNorm"](weight.address, count, *weight.shape)
            for weight, count in ((q_weight, heads), (k_weight, kv_heads))
        ]
        self._launch("qk_norm", _dtype(qkv), qkv, *parts, 1e-6, *qkv.shape, out)
        return out

    def add_shared(self, routed: Array, shared: Array, gate: Array) -> Array:
        out = self._empty(routed.shape, routed.dtype)
        self._launch("add_shared", _dtype(routed), routed, shared, gate, *routed.shape, out)
        return out

    def embedding(
        self,
        ids: Array,
        table: Array,
        *,
        scale: float = 1.0,
        first_id: int = 0,
        vocabulary: int | None = None,
    ) -> Array:
        out = self._empty((*ids.shape, table.shape[1]), "float32")
        shard = first_id, vocabulary or first_id + table.shape[0]
        self._launch("embedding", _dtype(out), ids, *ids.shape, _weight(table), *shard, scale, out)
        return out

    def route(
        self,
        logits: Array,
        top_k: int,
        scoring: str = "softmax",
        renormalize: bool = True,
        bias: Array | None = None,
        scale: float = 1.0,
        *,
        groups: int = 1,
        top_groups: int = 1,
        group_top: int = 1,
    ) -> list[Array]:
        out = [self._empty((logits.shape[0], top_k), dtype) for dtype in ("float32", "int32")]
        settings = (
            top_k,
            ENUMS["Scoring"][scoring],
            renormalize,
            scale,
            groups,
            top_groups,
            group_top,
        )
        self._launch("route", logits, bias, *logits.shape, *settings, *out)
        return out

    def dispatch(self, ids: Array, experts: int, expert_map: Array | None = None) -> list[Array]:
        shapes = [(experts + 1,), (ids.shape[0] * ids.shape[1],), ids.shape]
        out = [self._empty(shape, "int32") for shape in shapes]
        self._launch("dispatch", _choice(ids, expert_map), experts, *out)
        return out

    def token_ranks(self, ids: Array, expert_ranges: Array) -> Array:
        out = self._empty((ids.shape[0], expert_ranges.shape[0]), "int32")
        self._launch("token_ranks", ids, expert_ranges, *ids.shape, out.shape[1], out)
        return out

    def tally(self, ids: Array, counts: Array) -> None:
        self._launch("tally", ids, ids.shape[0] * ids.shape[1], *counts.shape, counts)

    def combine(self, rows: Array, weights: Array, token_rows: Array) -> Array:
        count, width = rows.shape
        out = self._empty((weights.shape[0], width), rows.dtype)
        self._launch(
            "combine", _dtype(rows), rows, weights, token_rows, count, *weights.shape, width, out
        )
        return out

    def fused_moe(
        self,
        x: Array,
        weights: Array,
        ids: Array,
        gate_up: Array,
        down: Array,
        expert_map: Array | None = None,
    ) -> Array:
        out = self._empty(x.shape, x.dtype)
        experts = (_choice(ids, expert_map), _weight(gate_up), _weight(down))
        self._launch("fused_moe", _dtype(x), x, weights, *experts, _activation("silu", True), out)
        return out

    def rope_table(self, positions: Array, frequencies: Array) -> Array:
        tokens, pairs = positions.shape[0], frequencies.shape[0]
        out = self._empty((tokens, 2 * pairs), "float32")
        self._launch("rope_table", positions, frequencies, tokens, pairs, 1.0, out)
        return out

    def paged_attention(
        self,
        qkv: Array,
        keys: Array,
        values: Array,
        *plan: Array,
        rope: Array,
        window: int | None = None,
    ) -> Array:
        kv_heads, width = keys.shape[1], _cache(keys).head_dim
        heads = qkv.shape[1] // width - 2 * kv_heads
        out = self._empty((qkv.shape[0], heads * width), qkv.dtype)
        paging = (_cache(keys), _cache(values), _batch(keys, *(*plan, rope)), window or 0)
        self._launch(
            "paged_attention", _dtype(qkv), qkv, heads, kv_heads, *paging, width**-0.5, out
        )
        return out

    def latent_attention(
        self,
        q: Array,
        q_rope: Array,
        latent: Array,
        k_rope: Array,
        cache: Array,
        *plan: Array,
        rope: Array,
    ) -> Array:
        out, width = self._empty(q.shape, q.dtype), latent.shape[1]
        inputs = (q, q_rope, latent, k_rope, q.shape[1] // width, width)
        paging = (_cache(cache), _batch(cache, *(*plan, rope)))
        self._launch(
            "latent_attention", _dtype(q), *inputs, *paging, _cache(cache).head_dim ** -0.5, out
        )
        return out

    def attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        causal: bool,
        *,
        lengths: Array | None,
        padding_side: str,
    ) -> Array:
        (batch, queries, heads, width), (_, keys, kv_heads, value_width) = q.shape, v.shape
        out = self._empty((batch, queries, heads, value_width), q.dtype)
        sizes = (batch, queries, keys, heads, kv_heads, width, value_width)
        self._launch(
            "attention",
            _dtype(q),
            q,
            k,
            v,
            lengths,
            *sizes,
            causal,
            padding_side == "left",
            width**-0.5,
            out,
        )
        return out

    def sample(self, logits: Array, **settings: Array) -> list[Array]:
        out = [self._empty(logits.shape[:1], dtype) for dtype in ("int32", "float32")]
        names = ("temperature", "top_k", "top_p", "seeds", "repetition_penalty", "history")
        history_width = settings["history"].shape[1] if "history" in settings else 0
        self._launch(
            "sample", logits, *logits.shape, *map(settings.get, names), history_width, *out
        )
        return out
