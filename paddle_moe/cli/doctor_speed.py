"""The part of `doctor` that says which variants a GPU uses, and how near its limits the ops are."""

import os
from collections.abc import Iterator

from paddle_moe.ops.device import Device
from paddle_moe.ops.native import paddle
from paddle_moe.ops.tuning import choice
from paddle_moe.ops.tuning.workloads import Workload, Workloads


def _variants() -> Iterator[str]:
    if choice.SETTING in os.environ:
        yield f"Variants    {os.environ[choice.SETTING]}, as {choice.SETTING} says"
    for verdicts in choice.verdicts_by_card.values():
        for name, verdict in verdicts.items():
            reason = verdict.failure or f"{verdict.speedup:.2f}× the plain kernel's speed"
            yield f"{'Using' if verdict.is_chosen else 'Not using':12}{name}: {reason}"


def _limits(make: Workloads) -> tuple[float, float]:
    """Returns the bytes and the operations a second of Paddle's own copy and GEMM."""
    side, repeats = make.size(8192, 64), range(make.size(4, 1))
    # Paddle has no 16-bit GEMM for the CPU, which runs its ops for the emulator.
    square = make.normal(side, side, dtype="float16" if make.size(1, 0) else "float32")
    copy = make.best_seconds(lambda: [square.clone() for _ in repeats])
    gemm = make.best_seconds(
        lambda: [paddle.matmul(square, square, transpose_y=True) for _ in repeats]
    )
    nbytes = side * side * square.element_size()
    return 2 * nbytes * len(repeats) / copy, 2 * side**3 * len(repeats) / gemm


def _workloads(make: Workloads) -> Iterator[Workload]:
    tokens = make.size(4096, 64)
    for format in ("bfloat16", "weight_only_int8", "weight_only_int4"):
        yield make.linear(format, 16)
        yield make.experts(format, 16)
    yield make.linear("bfloat16", tokens)
    yield make.experts("bfloat16", tokens)
    yield make.attention(make.size(16, 1), 1, 2 * tokens)
    yield make.attention(1, 5, 2 * tokens)
    yield make.attention(1, tokens, tokens)
    yield make.rms_norm(tokens)
    yield make.sample(make.size(16, 1))


def report_speed(device: Device) -> Iterator[str]:
    """Yields the choice of variants, and then a Markdown table."""
    yield from _variants()
    make = Workloads(device)
    bandwidth, arithmetic = _limits(make)
    limits = f"{bandwidth / 1e9:.0f} GB/s and {arithmetic / 1e12:.1f} TFLOP/s"
    yield f"Limits      {limits}, from Paddle's own copy and GEMM"
    yield from ("", "| Op | µs | Share of the limit |", "| --- | ---: | --- |")
    for workload in _workloads(make):
        seconds = make.seconds(workload)
        least, limit = max(
            (workload.bytes_read / bandwidth, "bandwidth"),
            (workload.operations / arithmetic, "arithmetic"),
        )
        yield f"| {workload.name} | {seconds * 1e6:.1f} | {least / seconds:.0%} of {limit} |"
