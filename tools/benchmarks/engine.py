"""Times `LLM.generate` by format, with speculation, by size, and beside a busy process.

python -m tools.benchmarks.engine formats speculation sizes neighbour
"""

import os
import statistics
import subprocess
import sys
import time

from paddle_moe import LLM, SamplingParams
from paddle_moe.cli.speed import Workload, tokens_per_second
from paddle_moe.formats import QUANT_TYPES
from tools.benchmarks.support import report
from tools.benchmarks.support.report import GRANITE, SMOL, print_heading, print_row

_ROUNDS = 3


def _rate(llm: LLM, work: Workload) -> str:
    return f"{statistics.median(tokens_per_second(llm, work) for _ in range(_ROUNDS)):,.0f}"


def formats() -> None:
    workloads = [Workload(256), Workload(1, 32)]
    print_heading("Granite", "GB", "Load, s", *workloads)
    for quant_type in (None, *QUANT_TYPES):
        start = time.perf_counter()
        with LLM(GRANITE, quant_type=quant_type) as llm:
            loading = f"{llm.weight_bytes / 1e9:.2f}", f"{time.perf_counter() - start:.1f}"
            print_row(quant_type or "16-bit", *loading, *(_rate(llm, work) for work in workloads))
    work = Workload(2048, 64)
    print_heading("SmolLM2's cache, in a8w8", work)
    for dtype in ("float16", "fp8_hybrid", "int8"):
        with LLM(SMOL, quant_type="a8w8", kv_cache_dtype=dtype) as llm:
            print_row(dtype, f"{tokens_per_second(llm, work):,.0f}")


def speculation() -> None:
    passage = " ".join(report.PASSAGE.read_text().split()[:110])
    tasks = {
        "repeat": f"Repeat this text exactly:\n\n{passage}",
        "edit": f"Copy this text, correcting its spelling:\n\n{passage.replace('the ', 'teh ', 3)}",
        "new text": "Tell me about the history of Lisbon.",
    }
    model, params = "HuggingFaceTB/SmolLM2-360M-Instruct", SamplingParams(120)
    methods = None, "inference_with_reference"
    models = [LLM(model, prefix_cache=False, speculate_method=method) for method in methods]
    print_heading("SmolLM2-360M", "Decode", "Speculating", "Ratio")
    for name, request in tasks.items():
        assert models[0].tokenizer
        prompt = models[0].tokenizer.render_chat([{"role": "user", "content": request}])
        rates, answers = [], set()
        for llm in models * _ROUNDS:
            tokens = llm.stream_tokens(prompt, params)
            next(tokens)
            start = time.perf_counter()
            answer = tuple(token.id for token in tokens)
            rates.append(len(answer) / (time.perf_counter() - start))
            answers.add(answer)
        assert len(answers) == 1
        plain, fast = statistics.median(rates[::2]), statistics.median(rates[1::2])
        print_row(name, f"{plain:.1f}", f"{fast:.1f}", f"{fast / plain:.2f}×")


def sizes() -> None:
    llm = LLM(SMOL, quant_type="a8w8")
    print_heading("SmolLM2 in a8w8", "Tokens a second")
    for work in (*map(Workload, (1, 16, 256)), *(Workload(1, 16, n) for n in (1, 4, 32, 128))):
        print_row(work, _rate(llm, work))
    for work in (Workload(4096), Workload(8000)):
        print_row(work, f"{tokens_per_second(llm, work):,.0f}")


def neighbour() -> None:
    llm, workloads = LLM(SMOL, quant_type="a8w8"), [Workload(256), Workload(1, 64)]
    print_heading("SmolLM2 in a8w8", *workloads)
    print_row("alone", *(_rate(llm, work) for work in workloads))
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            os.sched_setaffinity(busy.pid, [max(os.sched_getaffinity(0))])
            print_row("with one core kept busy", *(_rate(llm, work) for work in workloads))
        finally:
            busy.kill()


if __name__ == "__main__":
    report.run_chosen(__doc__, formats, speculation, sizes, neighbour)
