"""Times `LLM.generate`, for `paddle-moe bench` and the benchmark beside llama.cpp."""

import itertools
import time
from dataclasses import dataclass

import numpy as np

from paddle_moe.engine.llm import LLM
from paddle_moe.engine.requests import SamplingParams

# Draws tokens almost uniformly. Greedy answers to noise soon repeat one token, and with it the same
# few experts, which would flatter the result.
_SCATTERING_TEMPERATURE = 100.0


@dataclass(frozen=True)
class Workload:
    """`sequences` prompts of `prompt_tokens` each. With no `new_tokens`, it times the prefill."""

    prompt_tokens: int
    new_tokens: int = 0
    sequences: int = 1

    @property
    def context(self) -> int:
        """The tokens that are cached before the timing starts."""
        return self.prompt_tokens if self.new_tokens and self.prompt_tokens > 1 else 0

    def __str__(self) -> str:
        work = f"decode {self.new_tokens}" if self.new_tokens else f"prefill {self.prompt_tokens}"
        work += f" after {self.context}" if self.context else ""
        return work + (f" x {self.sequences} sequences" if self.sequences > 1 else "")


def tokens_per_second(llm: LLM, workload: Workload) -> float:
    """One run on new random prompts, so that the prefix cache cannot help."""
    answer = (workload.new_tokens or 1) + bool(workload.context)
    if workload.prompt_tokens + answer > llm.limits.max_length:
        raise ValueError(
            f"{workload} does not fit the {llm.limits.max_length} tokens of the context"
        )
    shape = (workload.sequences, workload.prompt_tokens)
    prompts = np.random.default_rng().integers(llm.limits.vocabulary, size=shape).tolist()
    params = SamplingParams(max_tokens=answer, temperature=_SCATTERING_TEMPERATURE, ignore_eos=True)
    start = time.perf_counter()
    if workload.context:
        tokens = llm.stream_tokens(prompts, params)
        list(itertools.islice(tokens, workload.sequences))
        start = time.perf_counter()
        list(tokens)
    else:
        llm.generate(prompts, params)
    return (
        workload.sequences
        * (workload.new_tokens or workload.prompt_tokens)
        / (time.perf_counter() - start)
    )
