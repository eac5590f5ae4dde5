"""The targets for an H100. This file needs no PyTorch."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

DECODE_STEP = "Whole decode step, 16 sequences"
FOUR_BITS = "4-bit decode GEMM"
MOE_PREFILL = "MoE prefill, bfloat16"
PREFILL_ATTENTION = "Prefill attention"
DECODE_ATTENTION = "Decode attention at 8,192 tokens, 1 to 64 sequences"


class Figures(NamedTuple):
    bandwidth_share: float
    teraflops: float
    speedup: float | None
    """Over the same work with 16-bit weights."""


_UNITS = {
    "bandwidth_share": "{:.0%} of bandwidth",
    "teraflops": "{:.0f} TFLOP/s",
    "speedup": "{:.1f}× the 16-bit one",
}
_GOALS = {
    DECODE_STEP: ("bandwidth_share", 0.8),
    FOUR_BITS: ("speedup", 3),
    MOE_PREFILL: ("teraflops", 550),
    PREFILL_ATTENTION: ("teraflops", 400),
    DECODE_ATTENTION: ("bandwidth_share", 0.8),
}


def table(results: Mapping[str, Sequence[Figures | None]]) -> Iterator[str]:
    """A target is met if all its workloads meet it. None stands for one that was not measured."""
    yield "| Work | Target on an H100 | Worst | Best | Verdict |"
    yield "| --- | --- | --- | --- | --- |"
    for name, (field, target) in _GOALS.items():
        values = [each and getattr(each, field) for each in results.get(name, [])]
        known, show = [value for value in values if value is not None], _UNITS[field].format
        met = sum(value >= target for value in known)
        if met < len(known):
            verdict = f"short in {len(known) - met} of {len(values)}"
        else:
            verdict = "met" if values and met == len(values) else "not measured in full"
        worst, best = (show(pick(known)) if known else "" for pick in (min, max))
        yield f"| {name} | {show(target)} | {worst} | {best} | {verdict} |"
