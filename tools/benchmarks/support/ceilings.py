"""The most tokens a second that this machine's memory and multipliers allow."""

import json
import math
import statistics
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from native_build import cpu, units
from paddle_moe import LLM, ops
from paddle_moe.cli.speed import Workload
from paddle_moe.decoder.spec import DecoderSpec
from paddle_moe.decoder.stack import Decoder
from paddle_moe.decoder.weights import Precision
from paddle_moe.formats import EIGHT_BIT_TWINS
from paddle_moe.ops.device import Device

_SAMPLED_STEPS = 8


@dataclass(frozen=True)
class Machine:
    """Each per second."""

    bytes: float
    float32: float
    int8: float
    int4: float

    def __str__(self) -> str:
        return (
            f"{self.bytes / 1e9:.1f} GB/s, {self.float32 / 1e9:.0f} GFLOP/s float32, "
            f"{self.int8 / 1e9:.0f} GOP/s int8, {self.int4 / 1e9:.0f} with 4-bit weights"
        )


def build_probe(isa: str) -> Path:
    program = units.ROOT / "build/ceilings"
    program.parent.mkdir(exist_ok=True)
    flags = [
        *units.HOST_FLAGS,
        *cpu.kernel_flags(isa),
    ]
    subprocess.run(
        [*units.host_compiler(), *flags, Path(__file__).with_suffix(".cc"), "-o", program],
        check=True,
    )
    return program


def measure(probe: Path, threads: int) -> Machine:
    return Machine(**json.loads(subprocess.check_output([probe, str(threads)])))


def count_experts_read(llm: LLM, sequences: int) -> float:
    """The distinct experts that a layer uses for that many random tokens; 1 for a dense model."""
    counts: list[int] = []
    route = ops.route

    def counting_route(*arguments: Any, **options: Any) -> Any:
        weights, ids = route(*arguments, **options)
        counts.extend(len(np.unique(step)) for step in ids.numpy().reshape(_SAMPLED_STEPS, -1))
        return weights, ids

    with mock.patch.object(ops, "route", counting_route):
        llm.logits(
            np.random.default_rng().integers(llm.limits.vocabulary, size=_SAMPLED_STEPS * sequences)
        )
    return statistics.mean(counts or [1])


def ceiling(
    machine: Machine, spec: DecoderSpec, quant_type: str | None, work: Workload, experts_read: float
) -> float:
    """Prefill: operations over rate. Decode: that, or bytes read over bandwidth if it is slower."""
    decoder = Decoder(spec, Precision(Device.named("cpu")))
    top_k = spec.experts.routing.top_k if spec.experts else 1
    cached_channels = sum(heads * width for heads, width in decoder.layers[0].attention.cache_heads)
    head_channels = (
        cached_channels + spec.latent.width if spec.latent else spec.key_width + spec.value_width
    )
    rate = {"a8w8": machine.int8, "a8w4": machine.int4}.get(quant_type or "", machine.float32)

    def weights(parts: Iterable[Any], experts: float) -> float:
        sources = [source for part in parts for source in part.sources("")]
        shares = {
            source.parameter: experts / source.parameter.shape[0]
            if source.name.startswith("experts.")
            else 1
            for source in sources
        }
        return sum(share * math.prod(parameter.shape) for parameter, share in shares.items())

    def arithmetic(weights: float, keys: float) -> float:
        return (
            2 * weights / rate
            + 2 * spec.layers * spec.heads * head_channels * keys / machine.float32
        )

    parts = [part for layer in decoder.layers for part in (layer.attention, layer.mlp)]
    if not work.new_tokens:
        # The last layer's MLP and the head run for one token only.
        return 1 / arithmetic(weights(parts[:-1], top_k), work.prompt_tokens / 2)
    keys, head = work.prompt_tokens + work.new_tokens / 2, spec.hidden * spec.vocabulary
    head_size = 1 if quant_type else 2
    size = 4.5 / 8 if quant_type in EIGHT_BIT_TWINS else head_size
    weight_bytes = weights(parts, experts_read) * size + head * head_size
    reading = (
        weight_bytes / work.sequences + 2 * spec.layers * cached_channels * keys
    ) / machine.bytes
    return 1 / max(reading, arithmetic(weights(parts, top_k) + head, keys))
