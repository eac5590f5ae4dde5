"""Times `paddle-moe serve` beside `LLM.generate`, soaks it on a small cache, and measures what one
client's heavy requests cost the others.

python -m tools.benchmarks.server throughput endurance isolation
"""

import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from paddle_moe import LLM, SamplingParams
from tests.support import tiny_models
from tools.benchmarks.support.pauses import report_pauses, report_waits
from tools.benchmarks.support.report import GRANITE, SMOL, run_chosen, seconds
from tools.benchmarks.support.server_process import Server
from tools.benchmarks.support.soak import soak

_CLIENTS, _REQUESTS = 16, 64


def _stream(server: Server, prompt: list[int], tokens: int) -> np.ndarray:
    """Streams one completion, and returns the seconds that each token took to arrive."""
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": True}
    times = [time.perf_counter()]
    for line in server.send("/v1/completions", body).getresponse():
        if line.startswith(b"data: {") and json.loads(line[6:])["choices"]:
            times.append(time.perf_counter())
    assert len(times) == 1 + tokens
    return np.diff(times)


def throughput() -> None:
    random = np.random.default_rng(0)
    prompts = [
        random.integers(100, 40000, random.integers(16, 128)).tolist() for _ in range(_REQUESTS)
    ]
    lengths = random.integers(32, 96, _REQUESTS).tolist()
    with LLM(SMOL, quant_type="a8w8", max_batch_size=_CLIENTS) as llm:
        params = [SamplingParams(n, temperature=1, ignore_eos=True) for n in lengths]
        direct = sum(lengths) / seconds(partial(llm.generate, prompts, params))
    with (
        Server("--model_name_or_path", SMOL, "--quant_type", "a8w8") as server,
        ThreadPoolExecutor(_CLIENTS) as pool,
    ):
        start = time.perf_counter()
        waits = list(pool.map(partial(_stream, server), prompts, lengths))
        served = sum(lengths) / (time.perf_counter() - start)
    print(f"New tokens a second: {served:.0f} served, {direct:.0f} direct ({served / direct:.0%})")
    for name, times in (
        ("to the first token", [w[0] for w in waits]),
        ("between tokens", np.concatenate([w[1:] for w in waits])),
    ):
        median, worst = np.percentile(times, [50, 99]) * 1e3
        print(f"Time {name}: median {median:.0f} ms, 99th percentile {worst:.0f} ms")


def endurance() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = tiny_models.write("granite", Path(folder))
        with Server("--model_name_or_path", model, "--kv_cache_tokens", 1024) as server:
            for first in range(0, 2000, 500):
                kinds, metrics = soak(server, range(first, first + 500)), server.metrics()
                memory = metrics["process_resident_memory_bytes"] / 1e6
                preempted = metrics["preemptions_total"]
                print(f"{dict(kinds)}: {memory:.1f} MB, {preempted:.0f} preemptions")


def isolation() -> None:
    with Server("--model_name_or_path", GRANITE, "--quant_type", "a8w8") as server:
        report_pauses(server)
        print()
        report_waits(server)


if __name__ == "__main__":
    run_chosen(__doc__, throughput, endurance, isolation)
