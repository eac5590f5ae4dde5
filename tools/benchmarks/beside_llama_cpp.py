"""Times LLM.generate and llama.cpp in alternation, and prints a Markdown table.

    python -m tools.benchmarks.beside_llama_cpp --llama_cpp BIN_FOLDER --gguf GGUF_FOLDER

BIN_FOLDER has llama-bench and llama-batched-bench, built for this processor. GGUF_FOLDER has
NAME-F16.gguf, NAME-Q8_0.gguf and NAME-Q4_0.gguf for each model, where NAME is the last part of its
id. --chart needs matplotlib.
"""

import json
import subprocess
from functools import partial
from pathlib import Path
from typing import NamedTuple

from paddle_moe import LLM, ops
from paddle_moe.checkpoint.locate import locate
from paddle_moe.cli.speed import Workload, tokens_per_second
from tools.benchmarks.support import ceilings, report
from tools.benchmarks.support.report import GRANITE, SMOL, make_parser, print_heading, print_row

# Maps our quant_type to llama.cpp's format with the same bits a weight.
FORMATS = {"a8w8": "Q8_0", "a8w4": "Q4_0", None: "F16"}
_USUAL = [Workload(512), Workload(1, 64), Workload(1, 16, 16)]
RUNS = {
    (GRANITE, "a8w8"): _USUAL,
    (GRANITE, "a8w4"): _USUAL,
    (GRANITE, None): _USUAL[:2],
    (SMOL, "a8w8"): _USUAL,
}
LONG_RUNS = {(GRANITE, "a8w8"): [Workload(4096), Workload(4096, 64)]}


class Row(NamedTuple):
    model: str
    weights: str
    work: Workload
    ours: float
    peer: float
    ceiling: float


def llama_cpp_rate(programs: Path, gguf: Path, work: Workload) -> float:
    def run(program: str, *options: object) -> dict[str, float]:
        command = [programs / program, "-m", gguf, "-t", ops.get_num_threads(), "-fa", "on"]
        done = subprocess.run(list(map(str, [*command, *options])), capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{program} failed:\n{done.stderr[-2000:]}")
        return json.loads(next(line for line in done.stdout.splitlines() if line.startswith("{")))

    if work.sequences == 1:
        prompt = 0 if work.new_tokens else work.prompt_tokens
        sizes = ["-p", prompt, "-n", work.new_tokens, "-d", work.context]
        return run("llama-bench", *sizes, "-r", 1, "--no-warmup", "-o", "jsonl")["avg_ts"]
    sizes = ["-npp", work.prompt_tokens, "-ntg", work.new_tokens, "-npl", work.sequences]
    context = work.sequences * max(256, work.prompt_tokens + work.new_tokens)
    return run("llama-batched-bench", *sizes, "-c", context, "--output-format", "jsonl")["speed_tg"]


def draw_chart(rows: list[Row], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(8, 0.9 + 0.42 * len(rows)), layout="constrained")
    for name, shift, color in (("paddle_moe", -0.2, "#1f6fb4"), ("llama.cpp", 0.2, "#a0a0a0")):
        rates = [row.ours if shift < 0 else row.peer for row in rows]
        shares = [100 * rate / row.ceiling for rate, row in zip(rates, rows, strict=True)]
        positions = [index + shift for index in range(len(rows))]
        bars = axes.barh(positions, shares, 0.4, color=color, label=name)
        axes.bar_label(bars, [f"{rate:,.0f}" for rate in rates], padding=2)
    axes.axvline(100, color="black", linestyle="--", linewidth=1, label="ceiling")
    axes.set_yticks(range(len(rows)), [f"{row.model} {row.weights}, {row.work}" for row in rows])
    axes.invert_yaxis()
    axes.set_xlabel("% of the machine's ceiling; labels are tokens a second")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--llama_cpp", type=Path, required=True, metavar="BIN_FOLDER")
    parser.add_argument("--gguf", type=Path, required=True, metavar="GGUF_FOLDER")
    parser.add_argument("--rounds", type=int, default=3, help="runs to take the median of")
    parser.add_argument("--long", action="store_true", help="time contexts of 4,096 tokens instead")
    parser.add_argument("--chart", type=Path, metavar="SVG_FILE")
    arguments = parser.parse_args()

    rows = []
    columns = "paddle_moe", "llama.cpp", "Ratio", "Ceiling", "Share"
    print_heading("Model", "Weights", "Work", *columns, labels=3)
    for (model, quant_type), workloads in (LONG_RUNS if arguments.long else RUNS).items():
        decoder = ceilings.unloaded_decoder(locate(model), quant_type)
        gguf = arguments.gguf / f"{model.rpartition('/')[2]}-{FORMATS[quant_type]}.gguf"
        with LLM(model, quant_type=quant_type) as llm:
            for work in workloads:
                experts = ceilings.count_experts_read(llm, work.sequences)
                limit, peer, ours = report.medians(
                    arguments.rounds,
                    partial(ceilings.ceiling, decoder, work, experts),
                    partial(llama_cpp_rate, arguments.llama_cpp, gguf, work),
                    partial(tokens_per_second, llm, work),
                )
                name, weights = "Granite" if model == GRANITE else "SmolLM2", quant_type or "16-bit"
                rows.append(Row(name, weights, work, ours, peer, limit))
                rates = f"{ours:,.1f}", f"{peer:,.1f}", f"{ours / peer:.2f}×"
                print_row(name, weights, work, *rates, f"{limit:,.0f}", f"{ours / limit:.0%}")
    machines = sorted(ceilings.measurements, key=lambda machine: machine.bytes)
    print(f"\nTokens a second; {ops.get_isa()} kernels on {ops.get_num_threads()} threads.")
    print(f"Ceilings from {machines[0]} to {machines[-1]}.")
    if arguments.chart:
        draw_chart(rows, arguments.chart)


if __name__ == "__main__":
    main()
