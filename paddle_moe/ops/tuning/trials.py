"""Tries variants against the plain kernels. It runs in a child process, as one may crash."""

import json
import os
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from paddle_moe.ops.device import Device, select_gpu
from paddle_moe.ops.native import library
from paddle_moe.ops.paddle_target import PaddleTarget
from paddle_moe.ops.reference.cases import all_cases
from paddle_moe.ops.tuning.choice import Verdict, load_blas
from paddle_moe.ops.tuning.workloads import Workload, Workloads

# This finds gross errors, and the check cases find the rest. An activation that multiplies two
# rounded sums can differ by half as much in a correct kernel.
_TOLERANCE = 0.1


class Trial(NamedTuple):
    workloads: Callable[[Workloads], Iterator[Workload]]
    cases: tuple[str, ...]
    """Check cases with these prefixes cover the formats and edges that the workloads do not."""


def _dense_prefill(make: Workloads) -> Iterator[Workload]:
    rows = make.size(1024, 64)
    yield make.linear("float16", rows)  # a T4 and a V100 have tensor cores for this type alone
    yield make.linear("bfloat16", rows, gated=True)


def _moe_prefill(make: Workloads) -> Iterator[Workload]:
    yield make.experts("bfloat16", make.size(4096, 64))


def _narrow_decode(make: Workloads) -> Iterator[Workload]:
    yield make.linear("bfloat16", 16, outputs=make.size(128, 0))
    yield make.linear("bfloat16", 16, outputs=make.size(1024, 0))


def _quantized_decode(make: Workloads) -> Iterator[Workload]:
    yield make.linear("weight_only_int4", 1, gated=True)
    yield make.linear("weight_only_int8", 4)
    yield make.experts("weight_only_int4", 16)


def _any_decode(make: Workloads) -> Iterator[Workload]:
    yield make.linear("bfloat16", 1)
    yield from _quantized_decode(make)


def _few_queries(make: Workloads) -> Iterator[Workload]:
    yield make.attention(1, make.size(5, 9), make.size(8192, 512))


def _attention_prefill(make: Workloads) -> Iterator[Workload]:
    yield make.attention(1, make.size(2048, 20), make.size(4096, 192))


def _short_kernels(make: Workloads) -> Iterator[Workload]:
    yield make.rms_norm(16)
    yield make.attention(1, 1, make.size(2048, 256))
    yield make.experts("bfloat16", 1)


_FORMATS = ("groupwise", "fp8 weights", "weight_only")
TRIALS = {
    "blas": Trial(_dense_prefill, ("linear 1290", "weight_only")),
    "cutlass": Trial(_moe_prefill, ("MoE of 350",)),
    "wgmma_attention": Trial(
        _attention_prefill, ("attention", "paged_attention", "expanded_attention")
    ),
    "dependent_launch": Trial(_short_kernels, ("sample", "linear 3 ")),
    "one_row_gemm": Trial(_any_decode, (*_FORMATS, "linear 3 ")),
    "split_keys": Trial(_few_queries, ("paged_attention",)),
    "split_depth": Trial(_narrow_decode, ("linear 3 ",)),
    "packed_dequantization": Trial(_quantized_decode, _FORMATS),
}


def _try(variant: str, device: Device, report: Callable[..., None]) -> Verdict:
    """Raises if the plain kernels cannot run either, as that says nothing about the variant."""
    make, target, speedups = Workloads(device), PaddleTarget(device), []
    library.choose_variants(device.handle, "none")
    plain = [
        (workload, target.download(workload.call(0))[0], make.seconds(workload))
        for workload in TRIALS[variant].workloads(make)
    ]
    report(running=variant)
    library.choose_variants(device.handle, variant)
    try:
        for workload, expected, seconds in plain:
            error = np.abs(target.download(workload.call(0))[0] - expected)
            typical = expected.std(-1, keepdims=True)
            if not (error <= _TOLERANCE * (typical + np.abs(expected))).all():
                return Verdict(None, f"differs from the plain kernel in {workload.name}")
            speedups.append(seconds / make.seconds(workload))
        for case in all_cases():
            if case.dtype != "float32" and str(case).startswith(TRIALS[variant].cases):
                case.run(target)
    except (AssertionError, ValueError) as failure:
        return Verdict(None, f"failed: {failure}")
    return Verdict(statistics.geometric_mean(speedups))


def main(card: int, skipped: list[str], descriptor: int) -> None:
    """Writes a line of JSON to the file descriptor as each variant starts to run and as it ends."""

    def report(**fields: object) -> None:
        os.write(descriptor, json.dumps(fields).encode() + b"\n")

    select_gpu(card)
    device = Device.named("gpu")
    load_blas()
    for variant in library.list_variants(device.handle).split(","):
        if variant in skipped:
            continue
        try:
            verdict = _try(variant, device, report)
        except MemoryError:
            report(out_of_memory=variant)  # which is not the variant's fault
            raise
        report(variant=variant, verdict=verdict)
        if verdict.failure:  # it may have left the card unusable for this process
            return
    report(finished=True)
