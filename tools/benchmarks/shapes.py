"""Measures memory and speed at the shapes of large models, with random weights.

    python -m tools.benchmarks.shapes [memory] [layers]

It needs 15 GB of memory, and as much in the temporary folder.
"""

import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from paddle_moe import LLM, SamplingParams
from paddle_moe.cli.speed import Workload, tokens_per_second
from tools.benchmarks.support import ceilings, random_checkpoint, real_configs
from tools.benchmarks.support.report import medians, print_heading, print_row, run_chosen

# With a small vocabulary and no dense layer, the MoE layers take nearly all of a step.
_ONLY_LAYERS = {"num_hidden_layers": 6, "vocab_size": 2048, "first_k_dense_replace": 0}
_ROUNDS = 7


def _load_and_generate(folder: Path, quant_type: str | None) -> tuple[float, float, float]:
    """Returns the weights' bytes, this process's peak memory, and the seconds of loading."""
    start = time.perf_counter()
    llm = LLM(folder, quant_type=quant_type)
    seconds = time.perf_counter() - start
    llm.generate([list(range(32))], SamplingParams(16, ignore_eos=True))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return llm.weight_bytes, peak, seconds


def memory() -> None:
    print_heading("Llama-2-7B", "Weights", "Peak memory", "Bound", "Seconds to load")
    with tempfile.TemporaryDirectory() as scratch:
        folder = random_checkpoint.write(real_configs.LLAMA_2_7B, "float16", Path(scratch))
        for quant_type in (None, "a8w8"):
            # A Pool ends its worker with SIGTERM, which Paddle answers with a C++ traceback.
            with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
                job = pool.submit(_load_and_generate, folder, quant_type)
                weights, peak, seconds = job.result()
            sizes = (f"{size / 1e9:.2f} GB" for size in (weights, peak, 1.15 * weights + 0.7e9))
            print_row(quant_type or "float16", *sizes, f"{seconds:.0f}")


def layers() -> None:
    work = Workload(1, 64)
    print_heading("Six layers of", "Weights", "Decode", "Ceiling", "Share", labels=2)
    for name, config in {
        "Qwen3-30B-A3B": real_configs.QWEN3_30B_A3B,
        "DeepSeek-V2-Lite": real_configs.DEEPSEEK_V2_LITE,
    }.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = random_checkpoint.write(config | _ONLY_LAYERS, "bfloat16", Path(scratch))
            for quant_type in (None, "a8w8"):
                with LLM(folder, quant_type=quant_type) as llm:
                    decoder = ceilings.unloaded_decoder(folder, quant_type)
                    experts = ceilings.count_experts_read(llm, 1)
                    ceiling = partial(ceilings.ceiling, decoder, work, experts)
                    limit, ours = medians(_ROUNDS, ceiling, partial(tokens_per_second, llm, work))
                cells = f"{ours:.1f}", f"{limit:.1f}", f"{ours / limit:.0%}"
                print_row(name, quant_type or "16-bit", *cells)


if __name__ == "__main__":
    run_chosen(__doc__, memory, layers)
