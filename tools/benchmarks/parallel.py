"""Measures running on several ranks, and prints Markdown tables.

    python -m tools.benchmarks.parallel decode layouts traffic link training

`layouts` compares 2 ranks with one rank that has all the threads, and `decode` does so more exactly
for one sequence in the best layout. `traffic` counts the bytes of dispatch and combine. `link`
times one layer, and `training` one training step, over a slow link between two network namespaces.
Those two need root.
"""

import math
import statistics
from functools import partial

from paddle_moe import LLM
from paddle_moe.cli.speed import Workload, tokens_per_second
from paddle_moe.parallel import Layout
from paddle_moe.parallel.launch.spawn import SpawnExecutor
from tools.benchmarks.support import on_ranks, slow_link
from tools.benchmarks.support.report import GRANITE, medians, print_heading, print_row, run_chosen

_WORKLOADS = [Workload(512), Workload(1, 64), Workload(1, 16, 16)]
_ROUNDS = 3


def copies_per_token(ranks: int, experts: int, top_k: int) -> float:
    """Returns the mean number of ranks that a token is sent to, under uniform routing."""
    return ranks * (1 - math.comb(experts - experts // ranks, top_k) / math.comb(experts, top_k))


def decode(rounds: int = 9) -> None:
    print_heading("Decode", "One rank", "Two ranks", "Share")
    alone = LLM(GRANITE, quant_type="a8w8")
    with LLM(GRANITE, quant_type="a8w8", tensor_parallel_degree=2, expert_parallel_degree=1) as two:
        # A workload with a context is timed through a stream.
        for name, work in (("generate", Workload(1, 64)), ("stream", Workload(2, 64))):
            rates = (partial(tokens_per_second, llm, work) for llm in (alone, two))
            base, ours = medians(rounds, *rates)
            print_row(name, f"{base:.1f}", f"{ours:.1f}", f"{ours / base:.0%}")


def layouts() -> None:
    print_heading("Tensor, data, expert", *_WORKLOADS)
    alone = LLM(GRANITE, quant_type="a8w8")
    for layout in (Layout(2, 1, 1), Layout(2, 1, 2), Layout(1, 2, 1), Layout(1, 2, 2)):
        degrees, cells = (layout.tensor, layout.data, layout.expert), []
        with LLM(GRANITE, None, None, "a8w8", None, *degrees) as ranked:
            for work in _WORKLOADS:
                rates = (partial(tokens_per_second, llm, work) for llm in (ranked, alone))
                ours, base = medians(_ROUNDS, *rates)
                cells.append(f"{ours:,.0f} ({ours / base:.0%})")
        print_row(", ".join(map(str, degrees)), *cells)


def traffic(tokens: int = 2048, hidden: int = 2048, experts: int = 128, top_k: int = 8) -> None:
    print_heading("Ranks", "Copies of a token", "Formula, MB", "Sent, MB", "Difference")
    for size in (2, 4, 8):
        executor = SpawnExecutor(size, on_gpu=False)
        sent = statistics.mean(executor.call(on_ranks.bytes_sent, tokens, hidden, experts, top_k))
        executor.close()
        copies = copies_per_token(size, experts, top_k)
        expected = tokens * copies * (size - 1) / size * 2 * hidden * 4
        megabytes = f"{expected / 1e6:.2f}", f"{sent / 1e6:.2f}"
        print_row(size, f"{copies:.2f}", *megabytes, f"{sent / expected - 1:+.1%}")


def print_link_table(results: dict[str, tuple[float, float]]) -> None:
    print_heading("Exchange", "MB a rank", "ms", "Speed")
    baseline = next(iter(results.values()))[0]
    for name, (seconds, sent) in results.items():
        print_row(name, f"{sent / 1e6:.2f}", f"{seconds * 1e3:.1f}", f"{baseline / seconds:.2f}×")


def link() -> None:
    print_link_table(slow_link.run_on_both(on_ranks.granite_layer))


def training() -> None:
    print_link_table(slow_link.run_on_both(on_ranks.training_step))


if __name__ == "__main__":
    run_chosen(__doc__, decode, layouts, traffic, link, training)
