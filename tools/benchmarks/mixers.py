"""Times recurrent, windowed and sparse models on a few layers of their shapes, with random weights.

    python -m tools.benchmarks.mixers [speed] [lengths]

It needs 10 GB of memory, and as much in the temporary folder.
"""

import mmap
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from paddle_moe import LLM, ops
from paddle_moe.cli.speed import Workload, tokens_per_second
from tools.benchmarks.support import ceilings, random_checkpoint, real_configs
from tools.benchmarks.support.report import medians, print_heading, print_row, run_chosen

_PREFILL, _DECODE = Workload(512), Workload(1, 64)
_ROUNDS = 5
_FEW_LAYERS = {
    "Qwen3.5-35B-A3B": real_configs.QWEN3_5_35B_A3B | {"num_hidden_layers": 4},
    "gpt-oss-20b": real_configs.GPT_OSS_20B | {"num_hidden_layers": 4},
    "Nemotron-3-Nano": real_configs.NEMOTRON_3_NANO | {"hybrid_override_pattern": "EMEMEM*"},
    "DeepSeek-V3.2": real_configs.DEEPSEEK_V3_2
    | {
        "num_hidden_layers": 2,
        "first_k_dense_replace": 0,
        "n_routed_experts": 32,
        "quantization_config": None,
    },
}
# A model's only mixer, beside few experts.
_ONE_MIXER = {
    "Qwen3.5's delta net": real_configs.QWEN3_5_35B_A3B
    | {"num_hidden_layers": 1, "num_experts": 8, "num_experts_per_tok": 1},
    "Nemotron's Mamba-2": real_configs.NEMOTRON_3_NANO | {"hybrid_override_pattern": "M"},
    "gpt-oss's window": real_configs.GPT_OSS_20B
    | {"num_hidden_layers": 1, "num_local_experts": 1, "num_experts_per_tok": 1},
}


@contextmanager
def _checkpoint(config: dict[str, Any]) -> Iterator[Path]:
    """With a small vocabulary, the layers take nearly all of a step."""
    with tempfile.TemporaryDirectory() as scratch:
        yield random_checkpoint.write(config | {"vocab_size": 2048}, "bfloat16", Path(scratch))


def _recurrent_share(llm: LLM) -> float:
    """The share of a prefill that the convolution, the recurrence and the gated norm take."""
    spent = []

    def timed(op: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        result = op(*arguments, **options)
        spent.append(time.perf_counter() - start)
        return result

    with ExitStack() as stack:
        for name in ("causal_conv", "recurrence", "gated_norm"):
            stack.enter_context(mock.patch.object(ops, name, partial(timed, getattr(ops, name))))
        rate = tokens_per_second(llm, _PREFILL)
    return sum(spent) * rate / _PREFILL.prompt_tokens


def speed() -> None:
    columns = "Tokens a second", "Ceiling", "Share", "Recurrent ops"
    print_heading("Shape", "Weights", "Work", *columns, labels=3)
    for name, config in _FEW_LAYERS.items():
        # Sparse attention selects keys only past index_topk tokens.
        long = [Workload(4096), Workload(4096, 64)] if "index_topk" in config else []
        with _checkpoint(config) as folder:
            for quant_type in (None, "a8w8"):
                decoder = ceilings.unloaded_decoder(folder, quant_type)
                with LLM(folder, quant_type=quant_type) as llm:
                    experts = ceilings.count_experts_read(llm, 1)
                    for work in (_PREFILL, _DECODE, *long):
                        limit, ours = medians(
                            1 if work in long else _ROUNDS,
                            partial(ceilings.ceiling, decoder, work, experts),
                            partial(tokens_per_second, llm, work),
                        )
                        is_recurrent = work == _PREFILL and decoder.state_bytes
                        recurrent = f"{_recurrent_share(llm):.0%}" if is_recurrent else ""
                        cells = f"{ours:,.1f}", f"{limit:,.1f}", f"{ours / limit:.0%}", recurrent
                        print_row(name, quant_type or "as stored", work, *cells)


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def lengths() -> None:
    columns = "Prefill, µs a token", "Decode, µs a token", "Memory, MB"
    print_heading("One layer with", "Tokens", *columns)
    for name, config in _ONE_MIXER.items():
        with _checkpoint(config) as folder, LLM(folder, prefix_cache=False) as llm:
            tokens_per_second(llm, Workload(2000, 8))
            for length in (2000, 20_000):
                times = (
                    1e6 / statistics.median(tokens_per_second(llm, work) for _ in range(3))
                    for work in (Workload(length), Workload(length, 256))
                )
                cells = [f"{each:,.0f}" for each in times]
                print_row(name, f"{length:,}", *cells, f"{_resident_bytes() / 1e6:,.0f}")


if __name__ == "__main__":
    run_chosen(__doc__, speed, lengths)
