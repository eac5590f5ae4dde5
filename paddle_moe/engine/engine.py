"""The engine: add, abort and step, on plain data. It knows nothing of text or of threads."""

import itertools
import random
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from paddle_moe.checkpoint.loader import load_decoder
from paddle_moe.checkpoint.zoo import read_spec
from paddle_moe.config import ModelFolder
from paddle_moe.decoder.weights import Precision
from paddle_moe.engine import sampler
from paddle_moe.engine.generation_config import suppressed_token_ids
from paddle_moe.engine.kv_cache import BLOCK_SIZE, KvCache
from paddle_moe.engine.logits_processors import LogitsProcessor, changes_per_row, make_processors
from paddle_moe.engine.options import Options
from paddle_moe.engine.pacing import Pacer
from paddle_moe.engine.requests import (
    MAX_LOGITS_CHUNK,
    OUT_OF_MEMORY,
    FinishReason,
    Request,
    SamplingParams,
    Status,
    StepOutput,
)
from paddle_moe.engine.runner import Runner
from paddle_moe.engine.scheduler import Scheduler
from paddle_moe.engine.sequence import Chunk, Sequence
from paddle_moe.engine.speculation import add_drafts, make_drafter
from paddle_moe.ops.device import Device
from paddle_moe.ops.native import paddle
from paddle_moe.parallel.ranks import Ranks

# The engine raises once more steps than this in a row have run out of memory.
_MAX_FAILED_STEPS = 3
_NOT_FINITE = (
    "the model's logits are not finite; "
    "if its keys or values exceed float16, kv_cache_dtype float32 holds them, "
    "and on a GPU dtype bfloat16 holds larger activations"
)


@dataclass(frozen=True)
class Limits:
    vocab_size: int
    max_length: int
    """The maximum number of tokens in a prompt plus its output."""
    max_length_reason: str

    def check(self, request: Request) -> None:
        length = len(request.prompt)
        if length == 0:
            raise ValueError("the prompt is empty")
        if length + (request.params is not None) > self.max_length:
            raise ValueError(
                f"the prompt has {length} tokens, but {self.max_length_reason} "
                f"allows {self.max_length} for a prompt and its answer together"
            )
        for token in (min(request.prompt), max(request.prompt)):
            if not 0 <= token < self.vocab_size:
                raise ValueError(f"token id {token} is outside the vocabulary of {self.vocab_size}")


@dataclass(slots=True)
class _SamplingState:
    """The sampler's state for one request. A request for logits has no such state."""

    params: SamplingParams
    seed: int
    stop_token_ids: frozenset[int]
    processors: list[LogitsProcessor]


class Engine:
    """One rank's engine. Tensor-parallel ranks get the same calls, and all ranks step together."""

    failure: Exception | None = None
    """Always None. Only a `DistributedEngine` can fail between calls."""

    def __init__(
        self, folder: ModelFolder, options: Options, eos_token_ids: Collection[int], ranks: Ranks
    ) -> None:
        whole = read_spec(folder)
        spec = whole.for_context(options.total_max_length)
        max_length = options.total_max_length or spec.max_positions
        # With LongRoPE, a larger total_max_length would allow more than the default context.
        is_chosen = options.total_max_length or max_length < whole.max_positions
        reason = "total_max_length" if is_chosen else "the model"
        self._suppressed = suppressed_token_ids(folder, spec.vocab_size)
        self.device = device = Device.named(options.device)
        options.check_model(spec, device.is_gpu)
        precision = Precision(device, options.quant_type, options.dtype)
        self._decoder = decoder = load_decoder(folder, spec, precision, options.progress, ranks)
        self.weight_bytes = decoder.nbytes
        counted = decoder.moe_layers if options.count_expert_tokens else {}
        self._expert_tokens = {index: moe.count_tokens() for index, moe in counted.items()}
        self._step_tokens = options.max_step_tokens or (8192 if device.is_gpu else 1024)
        self._cache = KvCache(decoder, options, max_length, self._step_tokens)
        cache_limit = min(manager.max_length for manager in self._cache.managers.values())
        if cache_limit < max_length:
            max_length, reason = cache_limit, "the KV cache (kv_cache_tokens)"
        self.limits = Limits(spec.vocab_size, max_length, reason)
        self._runner = Runner(decoder, self._cache, max_length, options.use_graphs)
        self._options, self._eos_token_ids = options, frozenset(eos_token_ids)
        # Tensor-parallel ranks must schedule alike, so their steps cannot depend on timings.
        pause_ms = options.max_pause_ms if ranks.tensor.size == 1 else None
        self._pacer = Pacer(pause_ms / 1000) if pause_ms else None
        self._failed_steps = 0
        self._random: random.Random = random.SystemRandom()
        if ranks.tensor.size > 1:
            secret = ranks.all_gather_object(self._random.getrandbits(128))[ranks.tensor.ranks[0]]
            self._random = random.Random(secret)
        self.reset()

    def reset(self) -> None:
        """Forgets every request and cached prefix, whatever state an interruption left them in."""
        self._cache.reset()
        limits = self._options.max_batch_size, self._step_tokens
        self.scheduler = Scheduler(self._cache.managers.values(), BLOCK_SIZE, *limits)
        self._drafter = make_drafter(self._options)
        self._sequences: dict[int, Sequence] = {}
        self._sampling: dict[Sequence, _SamplingState] = {}

    def add(self, request: Request) -> None:
        """The request must have passed `limits.check`."""
        prompt, params = request.prompt, request.params
        sequence = Sequence(request.id, list(prompt), group=request.group)
        if params is None:
            sequence.use_prefix_cache, sequence.max_chunk = False, MAX_LOGITS_CHUNK
            sequence.max_length = len(prompt)
        else:
            sequence.use_prefix_cache = self._options.prefix_cache
            sequence.cache_salt = params.cache_salt
            wanted = len(prompt) + int(params.max_tokens or self.limits.max_length)
            sequence.max_length = min(wanted, self.limits.max_length)
            seed = self._random.getrandbits(63) if params.seed is None else params.seed
            ids = (*params.stop_token_ids, *(() if params.ignore_eos else self._eos_token_ids))
            stops = frozenset(token for token in ids if 0 <= token < self.limits.vocab_size)
            processors = make_processors(params, prompt, stops, self._suppressed)
            self._sampling[sequence] = _SamplingState(params, seed, stops, processors)
        self._sequences[request.id] = sequence
        self.scheduler.add(sequence)

    def abort(self, request_id: int) -> None:
        if sequence := self._sequences.pop(request_id, None):
            self._sampling.pop(sequence, None)
            self.scheduler.remove(sequence)
            if self._drafter:
                self._drafter.rollback(sequence, 0)

    def status(self) -> Status:
        scheduler = self.scheduler
        tokens = {layer: np.array(counts.numpy()) for layer, counts in self._expert_tokens.items()}
        return Status(*scheduler.queue_lengths, *self._cache.usage(), scheduler.preemptions, tokens)

    def step(self) -> list[StepOutput]:
        start, pacer = time.perf_counter(), self._pacer
        chunks = self.scheduler.schedule(pacer.step_tokens if pacer else None)
        if not chunks:
            self._runner.run_without_tokens()
            return []
        try:
            outputs = self._run(chunks)
        except MemoryError as error:
            self._failed_steps += 1
            # Other ranks would be left waiting in a collective.
            if self._decoder.ranks.layout.size > 1 or self._failed_steps > _MAX_FAILED_STEPS:
                raise
            return self._fail_step(chunks, f"{OUT_OF_MEMORY}: {error}".removesuffix(": "))
        self._failed_steps = 0
        if pacer:
            pacer.record(chunks, time.perf_counter() - start)
        for output in outputs:
            if output.finish_reason:
                self.abort(output.request_id)
        return outputs

    def _fail_step(self, chunks: list[Chunk], cause: str) -> list[StepOutput]:
        """Fails the step's requests, and preempts the others so that they reuse freed blocks."""
        for chunk in chunks:
            self.abort(chunk.sequence.id)
        self.scheduler.preempt_all()
        self._cache.reset()
        return [StepOutput(c.sequence.id, finish_reason="error", error=cause) for c in chunks]

    def _run(self, chunks: list[Chunk]) -> list[StepOutput]:
        if self._drafter:
            chunks = add_drafts(chunks, self._drafter, self.scheduler, self._step_tokens)
        self._cache.prepare(chunks)
        sampled: list[Chunk] = []
        scored: list[Chunk] = []
        logit_rows: list[int] = []
        sampled_rows: list[int] = []  # indices into logit_rows
        end_row = 0
        for chunk in chunks:
            first_row, end_row = end_row, end_row + chunk.rows
            if chunk.sequence not in self._sampling:
                scored.append(chunk)
                logit_rows += range(first_row, end_row)
            elif chunk.reaches_end:
                sampled.append(chunk)
                sampled_rows += range(len(logit_rows), len(logit_rows) + 1 + len(chunk.drafts))
                logit_rows += range(end_row - 1 - len(chunk.drafts), end_row)
        logits = self._runner.run(chunks, logit_rows)

        outputs = []
        if scored:
            rows = logits.numpy()
            scored_rows = np.delete(rows, sampled_rows, axis=0) if sampled else rows
            outputs += self._report_logits(scored, scored_rows)
            logits = self.device.tensor(rows[sampled_rows])
        if sampled:
            outputs += self._sample(sampled, logits)
        return outputs

    def _sample(self, chunks: list[Chunk], logits: paddle.Tensor) -> Iterator[StepOutput]:
        """Samples each position as it would without drafts, and accepts drafts while they match."""
        rows = []
        for sequence, _, end, drafts in chunks:
            state = self._sampling[sequence]
            for offset, changes in enumerate(changes_per_row(state.processors, drafts)):
                rows.append(sampler.Row(state.params, state.seed, end + offset, changes))
        all_results = iter(sampler.sample(logits, rows, self.device))
        for sequence, _, _, drafts in chunks:
            results = list(itertools.islice(all_results, 1 + len(drafts)))
            for draft, result in zip((*drafts, None), results, strict=True):
                output = self._append(sequence, result)
                yield output
                if output.finish_reason or output.token_id != draft:
                    break
                sequence.num_computed += 1
            if self._drafter:
                self._drafter.rollback(sequence, sequence.num_computed)

    @staticmethod
    def _report_logits(chunks: list[Chunk], rows: np.ndarray) -> list[StepOutput]:
        outputs = []
        for sequence, start, end, _ in chunks:
            logits, rows = rows[: end - start], rows[end - start :]
            if not np.isfinite(logits).all():
                outputs.append(StepOutput(sequence.id, finish_reason="error", error=_NOT_FINITE))
                continue
            finish: FinishReason | None = "length" if end == sequence.max_length else None
            outputs.append(
                StepOutput(sequence.id, finish_reason=finish, logits=logits, first_position=start)
            )
        return outputs

    def _append(self, sequence: Sequence, sampled: sampler.Sampled) -> StepOutput:
        state, token = self._sampling[sequence], sampled.token
        if token < 0:
            return StepOutput(sequence.id, finish_reason="error", error=_NOT_FINITE)
        # An overflow in the keys or values would have shown in these logits.
        self.scheduler.publish(sequence)
        sequence.tokens.append(token)
        for processor in state.processors:
            processor.advance(token)
        finish: FinishReason | None = None
        if token in state.stop_token_ids:
            finish = "stop"
        elif len(sequence.tokens) >= sequence.max_length:
            finish = "length"
        return StepOutput(
            sequence.id,
            token,
            sampled.logprob,
            finish,
            cached_tokens=sequence.cached_tokens,
            logit=sampled.logit,
            top_logprobs=sampled.top_logprobs,
        )
