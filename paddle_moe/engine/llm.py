"""`LLM`: text and token ids in, completions out."""

import itertools
import operator
import os
import sys
import warnings
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from paddle_moe import host
from paddle_moe.checkpoint.footprint import Footprint
from paddle_moe.checkpoint.locate import locate
from paddle_moe.checkpoint.zoo import read_spec
from paddle_moe.config import Config
from paddle_moe.engine import generation_config
from paddle_moe.engine.driver import Driver
from paddle_moe.engine.engine import Engine, context_length
from paddle_moe.engine.jobs import GenerationJob, Job, LogitsJob
from paddle_moe.engine.kv_cache import cache_types
from paddle_moe.engine.options import Options
from paddle_moe.engine.ranked import RankedEngine
from paddle_moe.engine.requests import (
    OUT_OF_MEMORY,
    SCORED_TOKENS_PER_STEP,
    Completion,
    Request,
    SamplingParams,
    Status,
    StepOutput,
    Token,
)
from paddle_moe.ops.device import Device, card_bytes, means_gpu
from paddle_moe.parallel.launch.executor import create_executor
from paddle_moe.parallel.launch.launcher import launcher_name
from paddle_moe.parallel.layout import Layout, choose_layout
from paddle_moe.parallel.ranks import Ranks
from paddle_moe.text.detokenizer import IncrementalDetokenizer
from paddle_moe.text.messages import Messages
from paddle_moe.text.tokenizer import Tokenizer, has_tokenizer

Prompt = str | Sequence[int] | np.ndarray
Params = SamplingParams | Sequence[SamplingParams] | None


def _eos_token_ids(folder: Path, tokenizer: Tokenizer | None) -> set[int]:
    ids = set(generation_config.eos_token_ids(folder))
    if tokenizer and tokenizer.eos_token_id is not None:
        ids.add(tokenizer.eos_token_id)
    return ids


def _layout(model: str | os.PathLike[str], options: Options) -> Layout:
    size = options.rank_count
    heads = read_spec(locate(model, weights=False)).heads if size > 1 else None
    return choose_layout(size, *options.degrees, heads)


def _check_config(options: Options, layout: Layout, folder: Path) -> None:
    spec = read_spec(folder)
    cache_types(spec, options)
    context_length(spec, options)
    config, on_gpu = Config.read(folder / "config.json"), means_gpu(options.device)
    # How many of a launcher's ranks share this host is known only once they have met.
    on_host = 1 if launcher_name() else layout.size
    available = card_bytes() if on_gpu else host.available_memory() // on_host
    footprint = Footprint(config, options.quant_type, options.dtype, layout)
    footprint.require(footprint.weight_bytes(), available, on_gpu)


def _has_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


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

    `model_name_or_path` is a folder or a name on a hub. `chat_template` is a file to use instead of
    the model's own. `paddle_moe.engine.options.Options` lists the other options.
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
        # These fail before the weights are downloaded.
        self.options.check_device(means_gpu(device))
        self.layout = _layout(model_name_or_path, self.options)
        folder = locate(model_name_or_path, check=partial(_check_config, self.options, self.layout))
        self._folder = folder
        self.tokenizer: Tokenizer | None = None
        if chat_template or has_tokenizer(folder):
            self.tokenizer = Tokenizer(folder, Path(chat_template) if chat_template else None)
        eos_token_ids = _eos_token_ids(folder, self.tokenizer)
        self.sampling_defaults = generation_config.sampling_defaults(folder)
        """The fields of `SamplingParams` that generation_config.json sets."""
        loading = replace(self.options, progress=self.options.progress and _has_terminal())
        engine: Engine | RankedEngine
        if self.layout.size == 1:
            engine = Engine(folder, loading, eos_token_ids, Ranks())
        else:
            executor = create_executor(self.layout.size, device)
            name = os.fspath(model_name_or_path)
            engine = RankedEngine(executor, self.layout, name, folder, loading, eos_token_ids)
        self.limits, self.weight_bytes = engine.limits, engine.weight_bytes
        self.driver = Driver(engine)
        self._request_ids = itertools.count()

    @cached_property
    def device(self) -> Device:
        """This process's own. It opens no card until asked, as started ranks need all of theirs."""
        return Device.named(self.options.device)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        params: Params = None,
    ) -> list[Completion]:
        """Continues each prompt, a string or a list of token ids, with no chat template.

        `params` is for all prompts, or a list with one for each; without any, the model's
        `sampling_defaults` apply. A lone prompt's failure raises. Among several, a failed one warns
        and has finish_reason "error", and the rest go on.
        """
        batch = _pair_up(prompts, params)
        if len(batch) == 1:
            return [self._complete(self.prompt_job(*batch[0]))]

        jobs = [self._prompt_job_or_failure(*pair) for pair in batch]
        self._finish(jobs)
        if failures := [(index, job.error) for index, job in enumerate(jobs) if job.error]:
            index, error = failures[0]
            message = f"{len(failures)} of {len(jobs)} prompts failed; prompt {index}: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return [job.completion() for job in jobs]

    def as_completed(
        self, prompts: Prompt | Iterable[Prompt], params: Params = None
    ) -> Generator[tuple[int, Completion], None, None]:
        """`generate`, giving (index, completion) for each prompt as it ends, or fails."""
        jobs = [self._prompt_job_or_failure(*pair) for pair in _pair_up(prompts, params)]
        yield from ((index, job.completion()) for index, job in enumerate(jobs) if job.error)
        with closing(self._outputs(jobs)) as outputs:
            for index, output in outputs:
                if output.finish_reason:
                    self.driver.wait(jobs[index])
                    yield index, jobs[index].completion()

    def stream_tokens(
        self, prompts: Prompt | Iterable[Prompt], params: Params = None
    ) -> Generator[Token, None, None]:
        """The tokens of all the answers as they are drawn. A failure of any prompt raises."""
        jobs = [self.prompt_job(*pair) for pair in _pair_up(prompts, params)]
        with closing(self._outputs(jobs)) as outputs:
            for index, output in outputs:
                if output.token_id is None:
                    raise _failure(output.error)
                yield Token(
                    index, output.token_id, output.logprob, output.logit, output.finish_reason
                )

    def chat(
        self, messages: Messages, params: SamplingParams | None = None, **template_variables: Any
    ) -> Completion:
        """Answers a conversation, a list of {"role": ..., "content": ...}."""
        return self._complete(self.chat_job(messages, params, template_variables))

    def stream(
        self,
        prompt_or_messages: Prompt | Messages,
        params: SamplingParams | None = None,
        **template_variables: Any,
    ) -> Iterator[str]:
        """The answer to a prompt or a conversation, piece by piece. Closing it frees its work."""
        self._require_tokenizer("stream")
        given: Any = prompt_or_messages
        if isinstance(given, Sequence) and given and isinstance(given[0], Mapping):
            return self._pieces(self.chat_job(given, params, template_variables))
        if template_variables:
            raise TypeError(
                f"{', '.join(template_variables)}: only a conversation takes template variables"
            )
        return self._pieces(self.prompt_job(given, params))

    def logits(self, token_ids: Prompt) -> np.ndarray:
        """float32 [tokens, vocabulary], from the kernels that `generate` uses."""
        request = self._request(self._token_ids(token_ids), None)
        tokens, vocabulary = len(request.prompt), self.limits.vocabulary
        in_flight = 2 * min(tokens, SCORED_TOKENS_PER_STEP)
        host.require_memory(
            4 * (tokens + in_flight) * vocabulary,
            host.available_memory(),
            f"the logits of {tokens} tokens",
        )
        job = LogitsJob(request, vocabulary)
        self._finish([job])
        _raise_if_failed(job)
        return job.logits

    def status(self) -> Status:
        """The queue, the cache and the experts' tokens, added up over the replicas."""
        return self.driver.status()

    def close(self) -> None:
        """Frees the weights and the cache, and ends the ranks that it started."""
        self.driver.close()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(
                f"{purpose} needs a tokenizer, such as tokenizer.json, which {self._folder} lacks"
            )
        return self.tokenizer

    def _check_text_length(self, text: str) -> None:
        if self._require_tokenizer("text").surely_exceeds(text, self.limits.max_length):
            raise ValueError(
                f"the prompt has {len(text)} characters, but {self.limits.max_length_reason} "
                f"allows {self.limits.max_length} tokens"
            )

    def _token_ids(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            self._check_text_length(prompt)
            return self._require_tokenizer("text").encode(prompt) if prompt else []
        try:
            if isinstance(prompt, bytes | Mapping):
                raise TypeError(f"got {type(prompt).__name__}")
            return [operator.index(token) for token in prompt]
        except TypeError as error:
            raise ValueError(f"a prompt must be a string or a list of token ids: {error}") from None

    def _request(self, token_ids: list[int], params: SamplingParams | None) -> Request:
        request = Request(next(self._request_ids), token_ids, params)
        self.limits.check(request)
        return request

    def _job(
        self, token_ids: list[int], params: SamplingParams | None, context: Sequence[int]
    ) -> GenerationJob:
        params = SamplingParams(**self.sampling_defaults) if params is None else params
        if not isinstance(params, SamplingParams):
            raise TypeError(f"params must be a SamplingParams, got {type(params).__name__}")
        request = self._request(token_ids, params)
        tokenizer = self._require_tokenizer("stop") if params.stop else self.tokenizer
        if not tokenizer:
            return GenerationJob(request, None)
        specials = tokenizer.special_tokens_in(params.stop)
        text = IncrementalDetokenizer(tokenizer.decode, params.stop, context, specials)
        return GenerationJob(request, text, context)

    def prompt_job(self, prompt: Any, params: SamplingParams | None) -> GenerationJob:
        token_ids = self._token_ids(prompt)
        return self._job(token_ids, params, context=token_ids)

    def _prompt_job_or_failure(self, prompt: Any, params: SamplingParams | None) -> GenerationJob:
        try:
            return self.prompt_job(prompt, params)
        except ValueError as error:
            job = GenerationJob(Request(next(self._request_ids), [], params), None)
            job.fail(str(error))
            return job

    def twin_job(self, job: GenerationJob, params: SamplingParams) -> GenerationJob:
        """Another answer to a job's prompt."""
        return self._job(job.request.prompt, params, job.context)

    def chat_job(
        self, messages: Messages, params: SamplingParams | None, variables: dict[str, Any]
    ) -> GenerationJob:
        tokenizer = self._require_tokenizer("chat")
        ids = tokenizer.encode_chat(messages, variables, inspect=self._check_text_length)
        return self._job(ids, params, ids if variables.get("continue_final_message") else [])

    def _finish(self, jobs: Sequence[Job]) -> None:
        with self.driver.running(jobs):
            for job in jobs:
                self.driver.wait(job)

    def _outputs(self, jobs: Sequence[Job]) -> Generator[tuple[int, StepOutput], None, None]:
        arrived: deque[tuple[int, StepOutput]] = deque()
        for index, job in enumerate(jobs):
            job.listener = partial(lambda index, output: arrived.append((index, output)), index)
        with self.driver.running(jobs):
            for job in jobs:
                while not job.finish_reason or arrived:
                    self.driver.wait(job, or_until=lambda: bool(arrived))
                    while arrived:
                        yield arrived.popleft()

    def _complete(self, job: GenerationJob) -> Completion:
        self._finish([job])
        _raise_if_failed(job)
        return job.completion()

    def _pieces(self, job: GenerationJob) -> Iterator[str]:
        with self.driver.running([job]):
            for index in itertools.count():
                self.driver.wait(job, or_until=lambda: len(job.pieces) > index)  # noqa: B023
                if len(job.pieces) <= index:
                    break
                yield job.pieces[index]
        _raise_if_failed(job)


def _failure(error: str | None) -> Exception:
    return MemoryError(error) if str(error).startswith(OUT_OF_MEMORY) else RuntimeError(error)


def _raise_if_failed(job: Job) -> None:
    if job.error:
        raise _failure(job.error)
