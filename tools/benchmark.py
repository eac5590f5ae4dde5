"""Times LLM.generate beside llama.cpp, turn and turn about, and prints a Markdown table.

    python -m tools.benchmark --llama_cpp BIN_FOLDER --gguf GGUF_FOLDER

BIN_FOLDER has llama-bench and llama-batched-bench, built for this processor. GGUF_FOLDER has
NAME-F16.gguf and NAME-Q8_0.gguf for each model, where NAME is the last part of its id.
"""

import argparse
import json
import statistics
import subprocess
from pathlib import Path

from paddle_moe import LLM, ops
from paddle_moe.engine.locate import locate
from paddle_moe.engine.speed import Workload, tokens_per_second
from paddle_moe.engine.zoo import read_spec
from tools import ceilings

MODELS = ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"]
# Our quant_type, and llama.cpp's format of the same width.
FORMATS = {"a8w8": "Q8_0", None: "F16"}
WORKLOADS = [Workload(512), Workload(1, 64), Workload(1, 64, 16)]


def llama_cpp_rate(programs: Path, gguf: Path, work: Workload) -> float:
    def run(program: str, *options: object) -> dict[str, float]:
        command = [
            programs / program,
            "-m",
            gguf,
            "-t",
            ops.get_num_threads(),
            "-fa",
            "on",
            *options,
        ]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{program} failed:\n{done.stderr[-2000:]}")
        return json.loads(next(line for line in done.stdout.splitlines() if line.startswith("{")))

    if work.sequences == 1:
        prompt = 0 if work.new_tokens else work.prompt_tokens
        return run("llama-bench", "-p", prompt, "-n", work.new_tokens, "-r", 1, "-o", "jsonl")[
            "avg_ts"
        ]
    sizes = ["-npp", work.prompt_tokens, "-ntg", work.new_tokens, "-npl", work.sequences]
    context = work.sequences * max(256, work.prompt_tokens + work.new_tokens)
    return run("llama-batched-bench", *sizes, "-c", context, "--output-format", "jsonl")["speed_tg"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--llama_cpp", type=Path, required=True, metavar="BIN_FOLDER")
    parser.add_argument("--gguf", type=Path, required=True, metavar="GGUF_FOLDER")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--rounds", type=int, default=5, help="to take the median of")
    arguments = parser.parse_args()

    probe, machines = ceilings.build_probe(ops.get_isa()), []
    print("| Model | Weights | Work | paddle_moe | llama.cpp | Ratio | Ceiling | Share |")
    print("| --- | --- | --- | ---: | ---: | ---: | ---: | ---: |")
    for model in arguments.models:
        name, spec = model.rstrip("/").rpartition("/")[2], read_spec(locate(model))
        for quant_type, gguf_format in FORMATS.items():
            gguf = arguments.gguf / f"{name}-{gguf_format}.gguf"
            with LLM(model, quant_type=quant_type) as llm:
                for work in WORKLOADS:
                    experts = ceilings.count_experts_read(llm, work.sequences)
                    tokens_per_second(llm, work)  # warms up, as llama.cpp's programs do
                    rounds = []
                    for _ in range(arguments.rounds):
                        # A shared machine's speed drifts, so the ceiling is measured every round.
                        machines.append(ceilings.measure(probe, ops.get_num_threads()))
                        limit = ceilings.ceiling(
                            machines[-1], spec, bool(quant_type), work, experts
                        )
                        ours = tokens_per_second(llm, work)
                        rounds.append(
                            (ours, llama_cpp_rate(arguments.llama_cpp, gguf, work), limit)
                        )
                    ours, peer, limit = map(statistics.median, zip(*rounds, strict=True))
                    print(
                        f"| {name} | {quant_type or '16-bit'} | {work} | {ours:,.1f} | {peer:,.1f} "
                        f"| {ours / peer:.2f}× | {limit:,.0f} | {ours / limit:.0%} |",
                        flush=True,
                    )
    machines.sort(key=lambda machine: machine.bytes)
    print(f"\nTokens a second; {ops.get_isa()} kernels on {ops.get_num_threads()} threads.")
    print(f"Ceilings from {machines[0]} to {machines[-1]}.")


if __name__ == "__main__":
    main()
