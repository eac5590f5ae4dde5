"""The maximum tokens a second that this machine's memory bandwidth and arithmetic allow."""

import json
import math
import statistics
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from native_build import cpu, units
from paddle_moe import LLM, ops
from paddle_moe.cli.speed import Workload
from paddle_moe.decoder.spec import DecoderSpec
from paddle_moe.decoder.stack import Decoder
from paddle_moe.decoder.weights import Matrix, Precision
from paddle_moe.ops.device import Device

_SAMPLED_STEPS = 8


@dataclass(frozen=True)
class Machine:
    """Memory bandwidth in bytes a second, and operations a second for each data type."""

    bytes: float
    float32: float
    int8: float
    int4: float

    def __str__(self) -> str:
        return (
            f"{self.bytes / 1e9:.1f} GB/s, {self.float32 / 1e9:.0f} GFLOP/s float32, "
            f"{self.int8 / 1e9:.0f} GOP/s int8, {self.int4 / 1e9:.0f} with 4-bit weights"
        )


measurements: list[Machine] = []


@cache
def _probe() -> Path:
    program, source = units.ROOT / "build/ceilings", Path(__file__).with_suffix(".cc")
    program.parent.mkdir(exist_ok=True)
    flags = [*units.HOST_FLAGS, *cpu.kernel_flags(ops.get_isa())]
    subprocess.run([*units.host_compiler(), *flags, source, "-o", program], check=True)
    return program


def measure() -> Machine:
    output = subprocess.check_output([_probe(), str(ops.get_num_threads())])
    measurements.append(Machine(**json.loads(output)))
    return measurements[-1]


def count_experts_read(llm: LLM, sequences: int) -> float:
    """The distinct experts that a layer uses for that many random tokens; 1 for a dense model."""
    counts: list[int] = []
    route, num_tokens = ops.route, _SAMPLED_STEPS * sequences

    def counting_route(*arguments: Any, **options: Any) -> Any:
        weights, ids = route(*arguments, **options)
        counts.extend(len(np.unique(step)) for step in ids.numpy().reshape(_SAMPLED_STEPS, -1))
        return weights, ids

    with mock.patch.object(ops, "route", counting_route):
        llm.logits(np.random.default_rng().integers(llm.limits.vocab_size, size=num_tokens))
    return statistics.mean(counts or [1])


def ceiling(
    spec: DecoderSpec, quant_type: str | None, work: Workload, experts_read: float
) -> float:
    """The roofline in tokens a second: compute-bound, or in decode memory-bound if that is lower.
    The machine is measured on every call, because a shared machine's speed drifts."""
    machine, decoder = measure(), Decoder(spec, Precision(Device.named("cpu"), quant_type))
    modules = [sublayer.module for sublayer in decoder.sublayers]
    rates = {"a8w8": machine.int8, "a8w4": machine.int4}
    keys = work.prompt_tokens + work.new_tokens / 2 if work.new_tokens else work.prompt_tokens / 2
    cache_bytes = attention_flops = 0.0
    for mixer in decoder.mixers:
        seen, shapes = min(keys, mixer.cache.kind.sliding_window or keys), mixer.cache.shapes
        cache_bytes += 2 * seen * sum(heads * head_dim for heads, head_dim in shapes)
        # MLA's values are the latent part of its keys.
        channels = sum(head_dim for _, head_dim in shapes) + getattr(mixer.spec, "kv_lora_rank", 0)
        attention_flops += 2 * seen * mixer.spec.num_heads * channels

    def shares(module: Any, experts: float | None = None) -> Iterator[tuple[Matrix, float]]:
        """The part of each matrix that one token uses, or with `experts` that many of them."""
        for source in {source.parameter: source for source in module.sources("")}.values():
            if source.name.startswith("experts."):
                used = experts or module.spec.routing.top_k
                yield source.parameter, used / module.spec.num_experts
            elif isinstance(source.parameter, Matrix):
                yield source.parameter, 1

    def arithmetic_seconds(used: Iterable[tuple[Matrix, float]]) -> float:
        return attention_flops / machine.float32 + sum(
            2 * share * math.prod(matrix.shape) / rates.get(matrix.format, machine.float32)
            for matrix, share in used
        )

    def stored_bytes(matrix: Matrix) -> int:
        return matrix.nbytes if matrix.precision.quant_type else 2 * math.prod(matrix.shape)

    if not work.new_tokens:
        # The last layer's MLP and the head run for one token only.
        return 1 / arithmetic_seconds(chain(*map(shares, modules[:-1])))
    head = [(decoder.head, 1)]
    read = chain(head, *(shares(module, experts_read) for module in modules))
    weight_bytes = sum(share * stored_bytes(matrix) for matrix, share in read)
    reading_seconds = (weight_bytes / work.sequences + cache_bytes) / machine.bytes
    return 1 / max(reading_seconds, arithmetic_seconds(chain(head, *map(shares, modules))))
