"""Times `LLM.generate` and ik_llama.cpp on one GGUF file, in alternation.

    python -m tools.benchmarks.gguf_file FILE --peer PATH/llama-batched-bench

The peer feeds one token over and over, which reuses the same experts. Build it with random tokens.
"""

import subprocess
from functools import partial
from pathlib import Path

from paddle_moe import LLM, ops
from paddle_moe.cli.speed import Workload, tokens_per_second
from tools.benchmarks.support.report import make_parser, medians, print_heading, print_row


def peer_rate(program: Path, file: Path, work: Workload) -> float:
    sizes = ["-npp", work.prompt_tokens, "-ntg", work.new_tokens or 1, "-npl", work.sequences]
    command = [program, "-m", file, "-t", ops.get_num_threads(), "-fa", "on", "-rtr", "-c", 2048]
    done = subprocess.run(
        list(map(str, command + sizes)), capture_output=True, text=True, check=True
    )
    heading, _, values = (
        [cell.strip() for cell in line.split("|")]
        for line in (done.stdout + done.stderr).splitlines()
        if line.startswith("|")
    )
    return float(values[heading.index("S_TG t/s" if work.new_tokens else "S_PP t/s")])


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--peer", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=3, help="runs to take the median of")
    arguments = parser.parse_args()
    print_heading("Work", "paddle_moe", "ik_llama.cpp", "Ratio")
    with LLM(arguments.file) as llm:
        for work in (Workload(512), Workload(1, 64), Workload(1, 16, 16)):
            peer, ours = medians(
                arguments.rounds,
                partial(peer_rate, arguments.peer, arguments.file, work),
                partial(tokens_per_second, llm, work),
            )
            print_row(work, f"{ours:,.1f}", f"{peer:,.1f}", f"{ours / peer:.2f}×")


if __name__ == "__main__":
    main()
