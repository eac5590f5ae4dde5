"""Runs the workloads, and prints their times and the targets as Markdown tables."""

import time
from collections import defaultdict

import torch

from tools.gpu.timing import attention, decode_step, gemms, goals, recurrent, small_kernels
from tools.gpu.timing.measure import copy_bandwidth, measure
from tools.gpu.timing.shapes import REAL, TINY
from tools.gpu.timing.workload import Workload
from tools.gpu.torch_target import TorchTarget

_HEADER = """\
Plain has no variants, and Variants has all. The other columns are for the faster of the two.

| Model | Work | Plain µs | Variants µs | Of bandwidth | TFLOP/s | Over 16-bit \
| Fastest baseline | Its µs | Ratio |
| --- | --- | ---: | ---: | ---: | ---: | ---: | --- | ---: | ---: |"""


class _Table:
    def __init__(self, target: TorchTarget, choices: list[str]) -> None:
        self._target, self._choices = target, choices
        self._bandwidth = copy_bandwidth(target.device)
        self._seconds: dict[tuple[str, str], float] = {}
        self.unavailable: dict[str, str] = {}
        self.failures: list[str] = []
        print(f"\nCopy bandwidth: {self._bandwidth / 1e9:.0f} GB/s\n{_HEADER}")

    def add(self, workload: Workload) -> goals.Figures | None:
        """Prints a row. A wrong result has no figures."""
        self._target.ops.choose_variants("none")
        torch.manual_seed(0)  # so that each weight format meets the same routings
        comparison = workload.build()
        found = measure(self._target, comparison, self._choices)
        self.unavailable |= found.unavailable
        if found.mismatches:
            self.failures += (f"{workload.model}, {workload.name}: {x}" for x in found.mismatches)
            return None
        self._seconds[workload.model, workload.name] = best = min(found.ours.values())
        sixteen_bits = self._seconds.get((workload.model, workload.relative_to))
        figures = goals.Figures(
            comparison.bytes_read / best / self._bandwidth,
            comparison.operations / best / 1e12,
            sixteen_bits and sixteen_bits / best,
        )
        cells = [workload.model, workload.name]
        cells += [f"{found.ours[x] * 1e6:.1f}" if x in found.ours else "" for x in ("none", "all")]
        cells += [
            f"{figures.bandwidth_share:.0%}",
            f"{figures.teraflops:.1f}" if figures.teraflops else "",
            f"{figures.speedup:.2f}×" if figures.speedup else "",
        ]
        if found.baselines:
            name, theirs = min(found.baselines.items(), key=lambda pair: pair[1])
            cells += [name, f"{theirs * 1e6:.1f}", f"{theirs / best:.2f}×"]
        else:
            cells += ["none", "", ""]
        print(f"| {' | '.join(cells)} |", flush=True)
        return figures


@torch.no_grad()
def report(target: TorchTarget, choices: list[str], only: str, seconds: float) -> bool:
    """Returns whether every result was right. After `seconds`, only the targets' workloads run."""
    shapes, deadline = REAL if target.device == "cuda" else TINY, time.monotonic() + seconds
    table, results, skipped = _Table(target, choices), defaultdict(list), []
    jobs = decode_step, small_kernels, attention, gemms, recurrent
    workloads = [each for job in jobs for each in job.workloads(target, shapes)]
    needed = {(each.model, each.relative_to) for each in workloads if each.goal}
    for workload in workloads:
        label, figures = f"{workload.model}, {workload.name}", None
        is_needed = workload.goal or (workload.model, workload.name) in needed
        if only in label and not is_needed and time.monotonic() > deadline:
            skipped.append(f"{label}: out of time; `--only` can select it")
        elif only in label:
            try:
                figures = table.add(workload)
            except torch.OutOfMemoryError:
                skipped.append(f"{label}: out of memory")
            except ValueError as error:
                table.failures.append(f"{label}: {error}")
        results[workload.goal].append(figures)
    print("", *goals.table(results), "", sep="\n")
    for name, reason in table.unavailable.items():
        print(f"{name} did not always run: {reason}")
    for line in [*(f"Skipped {x}" for x in skipped), *(f"FAILED {x}" for x in table.failures)]:
        print(line)
    return not table.failures
