"""`LLM`, the Python API: text and token ids in, completions out."""

import os
import warnings
import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from paddle_moe.engine import generation_config
from paddle_moe.engine.engine import Engine
from paddle_moe.engine.job_builder import JobBuilder
from paddle_moe.engine.jobs import Delta, Job
from paddle_moe.engine.options import Options
from paddle_moe.engine.requests import OUT_OF_MEMORY, Completion, SamplingParams, Status, Token
from paddle_moe.engine.startup import find_model, start_engine
from paddle_moe.ops.device import Device
from paddle_moe.text.messages import Messages
from paddle_moe.text.tokenizer import Tokenizer, has_tokenizer

Prompt = str | Sequence[int] | np.ndarray
Params = SamplingParams | Sequence[SamplingParams] | None


def _pair_up(prompts: Any, params: Params) -> list[tuple[Any, SamplingParams | None]]:
    given = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    batch = [given] if isinstance(given, str | bytes | Mapping) else list(given)
    if batch and isinstance(batch[0], int | np.integer):
        batch = [batch]
    each_params = params if isinstance(params, Sequence) else [params] * len(batch)
    if len(each_params) != len(batch):
        raise ValueError(f"got {len(each_params)} SamplingParams for {len(batch)} prompts")
    return list(zip(batch, each_params, strict=True))


class LLM:
    """A loaded model. Any number of threads may call it; their requests share one batch.

    `model_name_or_path` is a folder, a GGUF file, or the name of either on a hub. `chat_template`
    is a file to use instead of the model's own template. `paddle_moe.engine.options.Options` lists
    the other options.
    """

    def __init__(
        self,
        model_name_or_path: str | os.PathLike[str],
        device: str | None = None,
        dtype: str | None = None,
        quant_type: str | None = None,
        kv_cache_dtype: str | None = None,
        tensor_parallel_degree: int | None = None,
        data_parallel_degree: int | None = None,
        expert_parallel_degree: int | None = None,
        *,
        chat_template: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        degrees = (tensor_parallel_degree, data_parallel_degree, expert_parallel_degree)
        self.options = Options(device, dtype, quant_type, kv_cache_dtype, *degrees, **options)
        folder, self.layout = find_model(model_name_or_path, self.options)
        self.tokenizer: Tokenizer | None = None
        if chat_template or has_tokenizer(folder):
            self.tokenizer = Tokenizer(folder, Path(chat_template) if chat_template else None)
        eos_token_ids = set(generation_config.eos_token_ids(folder))
        if self.tokenizer and self.tokenizer.eos_token_id is not None:
            eos_token_ids.add(self.tokenizer.eos_token_id)
        self.sampling_defaults = generation_config.sampling_defaults(folder)
        """The fields of `SamplingParams` that generation_config.json sets."""
        name = os.fspath(model_name_or_path)
        self.client = start_engine(name, folder, self.layout, self.options, eos_token_ids)
        weakref.finalize(self, self.client.close).atexit = False  # the client handles exit itself
        self.limits, self.weight_bytes = self.client.engine.limits, self.client.engine.weight_bytes
        self.builder = JobBuilder(folder, self.tokenizer, self.limits, self.sampling_defaults)

    @cached_property
    def device(self) -> Device:
        """This process's device. It is opened lazily, as spawned ranks need the GPU's memory."""
        engine = self.client.engine
        return engine.device if isinstance(engine, Engine) else Device.named(self.options.device)

    def generate(
        self, prompts: Prompt | Iterable[Prompt], params: Params = None
    ) -> list[Completion]:
        """Continues each prompt, a string or a list of token ids, with no chat template.

        `params` applies to all prompts, or is a list with one for each; by default the model's
        `sampling_defaults` apply. If the only prompt fails, the call raises. If some of several
        fail, it warns, their finish_reason is "error", and the others are unaffected.
        """
        batch = _pair_up(prompts, params)
        if len(batch) == 1:
            jobs = self.builder.from_prompt(*batch[0])
            list(self._run(jobs))
        else:
            jobs = [self.builder.from_prompt_or_failed(*pair) for pair in batch]
            list(self.client.submit(jobs))
        if failures := [(index, job.error) for index, job in enumerate(jobs) if job.error]:
            index, error = failures[0]
            message = f"{len(failures)} of {len(jobs)} prompts failed; prompt {index}: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return [job.completion() for job in jobs]

    def as_completed(
        self, prompts: Prompt | Iterable[Prompt], params: Params = None
    ) -> Generator[tuple[int, Completion], None, None]:
        """Like `generate`, but yields (index, completion) as each prompt finishes or fails."""
        jobs = [self.builder.from_prompt_or_failed(*pair) for pair in _pair_up(prompts, params)]
        yield from ((index, job.completion()) for index, job in enumerate(jobs) if job.error)
        for delta in self.client.submit(jobs):
            yield delta.job_index, jobs[delta.job_index].completion()

    def stream_tokens(
        self, prompts: Prompt | Iterable[Prompt], params: Params = None
    ) -> Generator[Token, None, None]:
        """Yields every prompt's tokens as they are sampled. It raises if any prompt fails."""
        jobs = [self.builder.from_prompt(*pair)[0] for pair in _pair_up(prompts, params)]
        for index, output, *_ in self._run(jobs, streaming=True):
            if (token_id := output.token_id) is not None:
                yield Token(index, token_id, output.logprob, output.logit, output.finish_reason)

    def chat(
        self, messages: Messages, params: SamplingParams | None = None, **template_variables: Any
    ) -> Completion:
        """Replies to a conversation, a list of {"role": ..., "content": ...}."""
        [job] = self.builder.from_messages(messages, params, template_variables)
        list(self._run([job]))
        return job.completion()

    def stream(
        self,
        prompt_or_messages: Prompt | Messages,
        params: SamplingParams | None = None,
        **template_variables: Any,
    ) -> Iterator[str]:
        """Yields the text as it is generated. Closing the iterator aborts the request."""
        self.builder.require_tokenizer("stream")
        given: Any = prompt_or_messages
        if isinstance(given, Sequence) and given and isinstance(given[0], Mapping):
            jobs = self.builder.from_messages(given, params, template_variables)
        elif template_variables:
            names = ", ".join(template_variables)
            raise TypeError(f"{names}: only a conversation takes template variables")
        else:
            jobs = self.builder.from_prompt(given, params)
        return (delta.text for delta in self._run(jobs, streaming=True) if delta.text)

    def logits(self, token_ids: Prompt) -> np.ndarray:
        """Returns float32 logits [num_tokens, vocab_size], from the kernels of `generate`."""
        job = self.builder.for_logits(token_ids)
        list(self._run([job]))
        return job.logits

    def status(self) -> Status:
        """Returns the state of the queue, the KV cache and the experts, summed over replicas."""
        return self.client.status()

    def close(self) -> None:
        """Frees the weights and the KV cache, and stops the ranks that it started."""
        self.client.close()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, jobs: Sequence[Job], streaming: bool = False) -> Iterator[Delta]:
        """Yields the jobs' deltas, and raises at the first job that fails."""
        for delta in self.client.submit(jobs, streaming=streaming):
            yield delta
            if error := delta.output.error:
                raise MemoryError(error) if error.startswith(OUT_OF_MEMORY) else RuntimeError(error)
