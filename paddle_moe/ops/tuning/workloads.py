"""Calls of the ops at the sizes of real models, and how long they take on a device."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from paddle_moe import ops
from paddle_moe.formats import QUANT_TYPES
from paddle_moe.ops.device import Device
from paddle_moe.ops.native import paddle
from paddle_moe.ops.recording import Recording

# Together, the weights that a workload cycles through are larger than any card's L2 cache.
_BYTES_PAST_L2 = 128 << 20
_CALLS = 8


def _float_type(format: str) -> str:
    return "bfloat16" if format in QUANT_TYPES else format


class Workload(NamedTuple):
    name: str
    call: Callable[[int], paddle.Tensor]
    """Takes the index of the call."""
    bytes_read: float
    operations: float = 0


class Workloads:
    def __init__(self, device: Device) -> None:
        self.device, self._rng = device, np.random.default_rng(0)
        self._is_emulated = str(device).startswith("emulator")

    def size(self, real: int, emulated: int) -> int:
        """The tests' emulator is a million times slower than a card."""
        return emulated if self._is_emulated else real

    def normal(self, *shape: int, scale: float = 1, dtype: str = "bfloat16") -> paddle.Tensor:
        # Drawing every value would take longer than all the trials. The period is a prime.
        period = (self._rng.standard_normal(65521, np.float32) * scale).astype(dtype)
        return self.device.tensor(np.resize(period, shape))

    def _weight(self, format: str, *shape: int) -> ops.PackedWeight:
        floats = self.normal(*shape, scale=shape[-1] ** -0.5, dtype=_float_type(format))
        return ops.pack(floats, format if format in QUANT_TYPES else None)

    def linear(self, format: str, rows: int, outputs: int = 0, gated: bool = False) -> Workload:
        outputs, inputs = (
            outputs or self.size(11008, 32),
            self.size(4096, 1024 if rows < 64 else 64),
        )
        weights = [self._weight(format, outputs, inputs)]
        nbytes = int(weights[0].data.size)
        copies = self.size(min(-(-_BYTES_PAST_L2 // nbytes), _CALLS), 1)
        weights += [self._weight(format, outputs, inputs) for _ in range(copies - 1)]
        linear = partial(ops.linear, activation="silu", gated=True) if gated else ops.linear
        x = self.normal(rows, inputs, dtype=_float_type(format))
        return Workload(
            f"{'gated ' * gated}linear, {rows} x {outputs} x {inputs}, {format}",
            lambda call: linear(x, weights[call % copies]),
            nbytes,
            2 * rows * outputs * inputs,
        )

    def experts(self, format: str, tokens: int) -> Workload:
        """A quarter of a layer of Qwen3-30B-A3B, with as many rows for each expert."""
        count, hidden_size, size = self.size(32, 2), self.size(2048, 64), self.size(768, 32)
        gate_up = self._weight(format, count, 2 * size, hidden_size)
        down = self._weight(format, count, hidden_size, size)
        chosen = np.argsort(self._rng.random((_CALLS, tokens, count)))[..., :2].astype(np.int32)
        ids = [self.device.tensor(each) for each in chosen]
        x, weights = self.normal(tokens, hidden_size), self.normal(tokens, 2, dtype="float32")
        share_read = np.mean([len(np.unique(each)) for each in chosen]) / count
        return Workload(
            f"fused_moe, {tokens} tokens, {format}",
            lambda call: ops.fused_moe(x, weights, ids[call], gate_up, down),
            float(share_read) * int(gate_up.data.size + down.data.size),
            12 * tokens * size * hidden_size,
        )

    def attention(self, sequences: int, queries: int, length: int) -> Workload:
        heads, kv_heads, head_dim = self.size(32, 2), self.size(4, 1), 128
        blocks = np.arange(sequences * length // ops.CACHE_BLOCK_TOKENS, dtype=np.int32)
        shape = len(blocks), kv_heads, ops.CACHE_BLOCK_TOKENS, head_dim
        caches = [self.normal(*shape, dtype="float16") for _ in range(2)]
        qkv = self.normal(sequences * queries, (heads + 2 * kv_heads) * head_dim, dtype="float16")
        starts = np.arange(sequences + 1, dtype=np.int32) * queries
        plan = blocks.reshape(sequences, -1), starts, np.full(sequences, length, np.int32)
        tensors = [self.device.tensor(array) for array in plan]
        return Workload(
            f"paged_attention, {sequences} x {queries} queries, {length} keys",
            lambda _: ops.paged_attention(qkv, *caches, *tensors),
            4 * float(np.prod(shape)),
            4 * sequences * heads * head_dim * queries * (length - (queries - 1) / 2),
        )

    def rms_norm(self, rows: int) -> Workload:
        width = self.size(4096, 64)
        x, weight = self.normal(rows, width), self.normal(width, dtype="float32")
        name = f"rms_norm, {rows} x {width}"
        return Workload(name, lambda _: ops.rms_norm(x, weight), 4 * rows * width)

    def sample(self, rows: int) -> Workload:
        vocab_size = self.size(151936, 256)
        logits = self.normal(rows, vocab_size, scale=3, dtype="float32")
        settings = np.full(rows, 0.9, np.float32)
        seeds = np.arange(2 * rows).reshape(rows, 2)
        options = self.device.tensors({"temperature": settings, "top_p": settings, "seeds": seeds})
        return Workload(
            f"sample, {rows} x {vocab_size}, top-p",
            lambda _: ops.sample(logits, **options)[0],
            4 * rows * vocab_size,
        )

    def best_seconds(self, run: Callable[[], object]) -> float:
        times = []
        for _ in range(self.size(6, 1)):
            self.device.synchronize()
            start = time.perf_counter()
            run()
            self.device.synchronize()
            times.append(time.perf_counter() - start)
        return min(times)

    def seconds(self, workload: Workload) -> float:
        """Returns the time of one call in a recording, as a decode step makes it."""
        calls = self.size(4 * _CALLS if workload.operations < 1e10 else 2, 1)

        def all_calls() -> paddle.Tensor:
            for call in range(1, calls):
                workload.call(call % _CALLS)
            return workload.call(0)

        return self.best_seconds(Recording(all_calls).replay) / calls
