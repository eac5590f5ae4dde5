"""Times `LLM.generate`, for `paddle-moe bench` and the benchmarks."""

import itertools
import time
from dataclasses import dataclass

import numpy as np

from paddle_moe.engine.llm import LLM
from paddle_moe.engine.requests import SamplingParams

# This samples almost uniformly. Greedy decoding of a random prompt soon repeats one token, and so
# reads the same few experts, which would flatter the result.
_UNIFORM_TEMPERATURE = 100.0


@dataclass(frozen=True)
class Workload:
    """`sequences` prompts of `prompt_tokens` each. With no `new_tokens`, it times the prefill."""

    prompt_tokens: int
    new_tokens: int = 0
    sequences: int = 1

    @property
    def context(self) -> int:
        """The number of tokens that are cached before the timing starts."""
        return self.prompt_tokens if self.new_tokens and self.prompt_tokens > 1 else 0

    def __str__(self) -> str:
        work = f"decode {self.new_tokens}" if self.new_tokens else f"prefill {self.prompt_tokens}"
        work += f" after {self.context}" if self.context else ""
        return work + (f" x {self.sequences} sequences" if self.sequences > 1 else "")


def tokens_per_second(llm: LLM, workload: Workload) -> float:
    """Times one run, on new random prompts so that the prefix cache cannot help."""
    max_tokens = (workload.new_tokens or 1) + bool(workload.context)
    if workload.prompt_tokens + max_tokens > llm.limits.max_length:
        raise ValueError(f"{workload} does not fit a context of {llm.limits.max_length} tokens")
    shape = (workload.sequences, workload.prompt_tokens)
    prompts = np.random.default_rng().integers(llm.limits.vocab_size, size=shape).tolist()
    params = SamplingParams(max_tokens, temperature=_UNIFORM_TEMPERATURE, ignore_eos=True)
    start = time.perf_counter()
    if workload.context:
        tokens = llm.stream_tokens(prompts, params)
        list(itertools.islice(tokens, workload.sequences))
        start = time.perf_counter()
        list(tokens)
    else:
        llm.generate(prompts, params)
    seconds = time.perf_counter() - start
    return workload.sequences * (workload.new_tokens or workload.prompt_tokens) / seconds
