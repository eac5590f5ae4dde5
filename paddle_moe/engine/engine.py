"""The engine: add, abort and step, on plain data. It knows nothing of text or of threads."""

import itertools
import random
import time
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from paddle_moe import ops
from paddle_moe.checkpoint.loader import load_decoder
from paddle_moe.checkpoint.zoo import read_spec
from paddle_moe.decoder.spec import DecoderSpec
from paddle_moe.decoder.weights import Precision
from paddle_moe.engine import sampler
from paddle_moe.engine.block_pool import BlockPool
from paddle_moe.engine.drafts import Drafter
from paddle_moe.engine.kv_cache import KvCache, cache_types
from paddle_moe.engine.options import Options
from paddle_moe.engine.pacing import Pacer
from paddle_moe.engine.requests import (
    OUT_OF_MEMORY,
    SCORED_TOKENS_PER_STEP,
    FinishReason,
    Request,
    SamplingParams,
    Status,
    StepOutput,
)
from paddle_moe.engine.runner import Runner
from paddle_moe.engine.scheduler import Scheduler
from paddle_moe.engine.sequence import Chunk, Sequence
from paddle_moe.ops.device import Device
from paddle_moe.ops.native import paddle
from paddle_moe.parallel.ranks import Ranks

# Guesses are nearly free only while a step is bound by reading the weights.
_ROWS_WITH_DRAFTS = 16
# Steps in a row that may run out of memory before the engine raises.
_MOST_FAILED_STEPS = 3
_NOT_FINITE = (
    "the model's logits are not finite; "
    "if its keys or values exceed float16, kv_cache_dtype float32 holds them"
)


@dataclass(frozen=True)
class Limits:
    vocabulary: int
    max_length: int
    """Of a prompt and its answer together."""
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
            if not 0 <= token < self.vocabulary:
                raise ValueError(f"token id {token} is outside the vocabulary of {self.vocabulary}")


@dataclass(slots=True)
class _Active:
    sequence: Sequence
    params: SamplingParams | None
    seed: int
    prompt_length: int
    final_length: int
    stop_token_ids: frozenset[int]
    drafter: Drafter | None
    answer_counts: Counter[int] = field(default_factory=Counter)

    def draw(self, drafts: tuple[int, ...]) -> sampler.Draw:
        """For the token after these guesses."""
        params, tokens, offsets = self.params, self.sequence.tokens, {}
        assert params
        if params.presence_penalty or params.frequency_penalty:
            counts = self.answer_counts + Counter(drafts) if drafts else self.answer_counts
            offsets = {
                token: -params.presence_penalty - count * params.frequency_penalty
                for token, count in counts.items()
            }
        if len(tokens) + len(drafts) - self.prompt_length < params.min_tokens:
            offsets |= dict.fromkeys(self.stop_token_ids, -np.inf)
        return sampler.Draw(params, self.seed, tokens, drafts, offsets)


def context_length(spec: DecoderSpec, options: Options) -> tuple[int, str]:
    """The most tokens of a prompt and its answer together, and what sets that."""
    if not options.total_max_length:
        return spec.rope.max_positions, "the model"
    if options.total_max_length > spec.rope.max_positions:
        raise ValueError(
            f"total_max_length {options.total_max_length} is beyond the model's context "
            f"of {spec.rope.max_positions} tokens"
        )
    return options.total_max_length, "total_max_length"


class Engine:
    """On several ranks, those of a replica get the same calls, and all of them step together."""

    failure: Exception | None = None
    """Only a `RankedEngine` can fail between calls."""

    def __init__(
        self, folder: Path, options: Options, eos_token_ids: Collection[int], ranks: Ranks
    ) -> None:
        spec = read_spec(folder)
        cache_types(spec, options)  # refused before the weights are read
        max_length, reason = context_length(spec, options)
        self._device = device = Device.named(options.device)
        options.check_device(device.is_gpu)
        precision = Precision(device, options.quant_type, options.dtype)
        self._decoder = decoder = load_decoder(folder, spec, precision, options.progress, ranks)
        self.weight_bytes = decoder.nbytes
        self._expert_tokens = decoder.count_expert_tokens() if options.count_expert_tokens else {}
        self._step_tokens = options.max_step_tokens or (8192 if device.is_gpu else 1024)
        self._cache = KvCache(decoder, options, max_length, self._step_tokens)
        if self._cache.blocks * ops.CACHE_BLOCK_TOKENS < max_length:
            max_length, reason = (
                self._cache.blocks * ops.CACHE_BLOCK_TOKENS,
                "the KV cache (kv_cache_tokens)",
            )
        self.limits = Limits(spec.vocabulary, max_length, reason)
        self._runner = Runner(decoder, self._cache, max_length, options.use_graphs)
        self._options, self._eos_token_ids = options, frozenset(eos_token_ids)
        # The ranks of a replica must schedule alike, which their clocks would not allow.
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
        limits = self._options.max_batch_size, self._step_tokens
        self.scheduler = Scheduler(self._new_pool(), ops.CACHE_BLOCK_TOKENS, *limits)
        self._active: dict[int, _Active] = {}

    def add(self, request: Request) -> None:
        """The request must have passed `limits.check`."""
        params = request.params
        use_prefix_cache = self._options.prefix_cache and params is not None
        salt = params.cache_salt if params else ""
        sequence = Sequence(request.id, list(request.prompt), use_prefix_cache, salt, request.group)
        if params is None:
            sequence.max_chunk = SCORED_TOKENS_PER_STEP
        seed = params.seed if params and params.seed is not None else self._random.getrandbits(63)
        final_length = self.limits.max_length
        if params and params.max_tokens:
            final_length = min(final_length, len(request.prompt) + int(params.max_tokens))
        stops = (
            {*params.stop_token_ids, *(() if params.ignore_eos else self._eos_token_ids)}
            if params
            else set()
        )
        known_stops = frozenset(token for token in stops if 0 <= token < self.limits.vocabulary)
        options, drafter = self._options, None
        if params and options.speculate_method:
            drafter = Drafter(
                options.speculate_max_ngram_size, options.speculate_max_draft_token_num
            )
        self._active[request.id] = _Active(
            sequence, params, seed, len(request.prompt), final_length, known_stops, drafter
        )
        self.scheduler.add(sequence)

    def abort(self, request_id: int) -> None:
        if active := self._active.pop(request_id, None):
            self.scheduler.remove(active.sequence)

    def status(self) -> Status:
        scheduler, pool = self.scheduler, self.scheduler.pool
        tokens = {layer: np.array(counts.numpy()) for layer, counts in self._expert_tokens.items()}
        blocks = pool.capacity - pool.available, pool.capacity
        return Status(*scheduler.queue_lengths, *blocks, scheduler.preemptions, tokens)

    def step(self) -> list[StepOutput]:
        start, pacer = time.perf_counter(), self._pacer
        chunks = self.scheduler.schedule(pacer.step_tokens if pacer else None)
        if not chunks:
            self._decoder.serve_other_replicas()
            return []
        try:
            outputs = self._run(chunks)
        except MemoryError as error:
            self._failed_steps += 1
            # Other ranks would be left waiting in a collective.
            if self._decoder.ranks.layout.size > 1 or self._failed_steps > _MOST_FAILED_STEPS:
                raise
            return self._fail_step(chunks, f"{OUT_OF_MEMORY}: {error}".removesuffix(": "))
        self._failed_steps = 0
        if pacer:
            pacer.record(chunks, time.perf_counter() - start)
        for output in outputs:
            if output.finish_reason:
                self.abort(output.request_id)
        return outputs

    def _new_pool(self) -> BlockPool:
        return BlockPool(self._cache.blocks, self._cache.idle_blocks)

    def _fail_step(self, chunks: list[Chunk], cause: str) -> list[StepOutput]:
        """Fails the step's requests. The others restart in an empty pool, on memory in use."""
        for chunk in chunks:
            self.abort(chunk.sequence.id)
        self.scheduler.restart(self._new_pool())
        return [StepOutput(c.sequence.id, finish_reason="error", error=cause) for c in chunks]

    def _run(self, chunks: list[Chunk]) -> list[StepOutput]:
        if self._options.speculate_method:
            chunks = self._with_drafts(chunks)
        self._cache.check_growth(self.scheduler.pool)
        sampled: list[Chunk] = []
        scored: list[Chunk] = []
        logit_rows: list[int] = []
        sampled_rows: list[int] = []  # among the logits
        end_row = 0
        for chunk in chunks:
            active = self._active[chunk.sequence.id]
            first_row, end_row = end_row, end_row + chunk.rows
            if active.params is None:
                scored.append(chunk)
                logit_rows += range(first_row, end_row)
            elif chunk.end == len(chunk.sequence.tokens):
                sampled.append(chunk)
                sampled_rows += range(len(logit_rows), len(logit_rows) + 1 + len(chunk.drafts))
                logit_rows += range(end_row - 1 - len(chunk.drafts), end_row)
        logits = self._runner.run(chunks, logit_rows)

        outputs = []
        if scored:
            rows = logits.numpy()
            outputs += self._report_logits(
                scored, np.delete(rows, sampled_rows, axis=0) if sampled else rows
            )
            logits = self._device.tensor(rows[sampled_rows])
        if sampled:
            outputs += self._sample(sampled, logits)
        return outputs

    def _with_drafts(self, chunks: list[Chunk]) -> list[Chunk]:
        spare = min(_ROWS_WITH_DRAFTS, self._step_tokens) - sum(chunk.rows for chunk in chunks)
        drafted = []
        for index, chunk in enumerate(chunks):
            active, tokens = self._active[chunk.sequence.id], chunk.sequence.tokens
            most = min(-(-spare // (len(chunks) - index)), active.final_length - len(tokens) - 1)
            if active.drafter and most > 0 and chunk.end == len(tokens):
                drafts = active.drafter.propose(tokens)[:most]
                count = self.scheduler.room_after(chunk.sequence, len(drafts))
                chunk, spare = chunk._replace(drafts=tuple(drafts[:count])), spare - count
            drafted.append(chunk)
        return drafted

    def _sample(self, chunks: list[Chunk], logits: paddle.Tensor) -> Iterator[StepOutput]:
        """Each position is drawn as it would be alone, and counts if the guesses before it held."""
        draws = [
            self._active[chunk.sequence.id].draw(chunk.drafts[:count])
            for chunk in chunks
            for count in range(1 + len(chunk.drafts))
        ]
        drawn = iter(sampler.sample(logits, draws, self._device))
        for sequence, _, _, drafts in chunks:
            results = list(itertools.islice(drawn, 1 + len(drafts)))
            for guess, result in zip((*drafts, None), results, strict=True):
                output = self._extend(self._active[sequence.id], result)
                yield output
                if output.finish_reason or output.token_id != guess:
                    break
                sequence.cached += 1

    @staticmethod
    def _report_logits(chunks: list[Chunk], rows: np.ndarray) -> list[StepOutput]:
        outputs = []
        for sequence, start, end, _ in chunks:
            logits, rows = rows[: end - start], rows[end - start :]
            if not np.isfinite(logits).all():
                outputs.append(StepOutput(sequence.id, finish_reason="error", error=_NOT_FINITE))
                continue
            finish: FinishReason | None = "length" if end == len(sequence.tokens) else None
            outputs.append(
                StepOutput(sequence.id, finish_reason=finish, logits=logits, first_position=start)
            )
        return outputs

    def _extend(self, active: _Active, drawn: sampler.Drawn) -> StepOutput:
        sequence, token = active.sequence, drawn.token
        if token < 0:
            return StepOutput(sequence.id, finish_reason="error", error=_NOT_FINITE)
        # These logits depend on every key and value of the sequence, so all of those are finite.
        self.scheduler.publish(sequence)
        sequence.tokens.append(token)
        active.answer_counts[token] += 1
        finish: FinishReason | None = None
        if token in active.stop_token_ids:
            finish = "stop"
        elif len(sequence.tokens) >= active.final_length:
            finish = "length"
        return StepOutput(
            sequence.id,
            token,
            drawn.logprob,
            finish,
            cached_tokens=sequence.prefix_hit,
            logit=drawn.logit,
            top_logprobs=drawn.alternatives,
        )
