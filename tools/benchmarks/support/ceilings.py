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
from paddle_moe.checkpoint.loader import open_checkpoint
from paddle_moe.checkpoint.zoo import read_spec
from paddle_moe.cli.speed import Workload
from paddle_moe.config import ModelFolder
from paddle_moe.decoder.spec import AttentionSpec, DeltaNetSpec, MixerSpec, RecurrentSpec
from paddle_moe.decoder.stack import Decoder
from paddle_moe.decoder.weights import Matrix, Precision
from paddle_moe.ops.device import Device
from paddle_moe.ops.exact_formats import GROUPWISE, GroupwiseFormat
from paddle_moe.parallel.ranks import Ranks

_SAMPLED_STEPS, _SAMPLED_POSITIONS = 8, 65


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


def unloaded_decoder(folder: ModelFolder, quant_type: str | None) -> Decoder:
    """The checkpoint's decoder, whose matrices have their formats and no memory."""
    precision = Precision(Device.named("cpu"), quant_type)
    with open_checkpoint(folder, read_spec(folder), precision, Ranks()) as checkpoint:
        return checkpoint.decoder


def _mixing_costs(spec: MixerSpec, keys: float) -> tuple[float, float]:
    """The cached bytes that a token reads, and its operations on them, after `keys` others."""
    if isinstance(spec, RecurrentSpec):
        # Each element gets an update and gives an output, and a delta net also looks up the key.
        elements = spec.num_heads * spec.key_dim * spec.value_dim
        return 4 * elements, 2 * (2 + isinstance(spec, DeltaNetSpec)) * elements
    if isinstance(spec, AttentionSpec):
        channels = 2 * min(keys, spec.sliding_window or keys) * spec.head_dim
        return 2 * spec.num_kv_heads * channels, 2 * spec.num_heads * channels
    # MLA's values are the latent part of its keys.
    seen, key_dim = min(keys, spec.index_topk or keys), spec.kv_lora_rank + spec.rope.dim
    nbytes, operations = (
        2 * seen * key_dim,
        2 * seen * spec.num_heads * (key_dim + spec.kv_lora_rank),
    )
    if spec.indexer and seen < keys:
        nbytes += 2 * keys * spec.indexer.head_dim
        operations += 2 * keys * spec.indexer.num_heads * spec.indexer.head_dim
    return nbytes, operations


def _rate(machine: Machine, format: str) -> float:
    if format.startswith(GROUPWISE):
        return machine.int4 if GroupwiseFormat.parse(format).bits == 4 else machine.int8
    return {"a8w8": machine.int8, "a8w4": machine.int4}.get(format, machine.float32)


def ceiling(decoder: Decoder, work: Workload, experts_read: float) -> float:
    """The roofline in tokens a second: compute-bound, or in decode memory-bound if that is lower.
    The machine is measured on every call, because a shared machine's speed drifts."""
    machine, modules = measure(), [sublayer.module for sublayer in decoder.sublayers]
    first = work.prompt_tokens if work.new_tokens else 0
    positions = np.linspace(first, work.prompt_tokens + work.new_tokens, _SAMPLED_POSITIONS)
    costs = [[_mixing_costs(spec, keys) for spec in decoder.spec.mixers] for keys in positions]
    cache_bytes, attention_flops = np.mean(costs, axis=0).sum(axis=0).tolist()

    def shares(module: Any, experts: float | None = None) -> Iterator[tuple[Matrix, float]]:
        """The part of each matrix that one token uses, or with `experts` that many of them."""
        for source in {source.parameter: source for source in module.sources("")}.values():
            if not isinstance(source.parameter, Matrix):
                continue
            if source.name.startswith("experts."):
                used = experts or module.spec.routing.top_k
                yield source.parameter, used / module.spec.num_experts
            else:
                yield source.parameter, 1

    def arithmetic_seconds(used: Iterable[tuple[Matrix, float]]) -> float:
        return attention_flops / machine.float32 + sum(
            2 * share * math.prod(matrix.shape) / _rate(machine, matrix.format)
            for matrix, share in used
        )

    def stored_bytes(matrix: Matrix) -> int:
        return min(matrix.nbytes, 2 * math.prod(matrix.shape))

    if not work.new_tokens:
        # What follows the last mixer runs for one token only.
        for_every_token = modules[: modules.index(decoder.mixers[-1]) + 1]
        return 1 / arithmetic_seconds(chain(*map(shares, for_every_token)))
    head = [(decoder.head, 1)]
    read = chain(head, *(shares(module, experts_read) for module in modules))
    weight_bytes = sum(share * stored_bytes(matrix) for matrix, share in read)
    reading_seconds = (weight_bytes / work.sequences + cache_bytes) / machine.bytes
    return 1 / max(reading_seconds, arithmetic_seconds(chain(head, *map(shares, modules))))
