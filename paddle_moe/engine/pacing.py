"""How many tokens a step computes, and for which of the running sequences."""

from collections import Counter
from collections.abc import Collection

from paddle_moe.engine.sequence import Chunk, Sequence

# Pacing never leaves a step fewer than this many tokens for prefill and for decode.
_MIN_PROMPT_TOKENS, _MIN_DECODE_TOKENS = 32, 8
# Step times vary, and grow with the context, so the target is this fraction of the limit.
_TARGET_FRACTION = 0.6


class Pacer:
    """Estimates how many tokens a step can compute within `max_pause_ms`."""

    def __init__(self, limit_seconds: float) -> None:
        self._seconds = _TARGET_FRACTION * limit_seconds
        self.step_tokens = _MIN_PROMPT_TOKENS

    def record(self, chunks: list[Chunk], seconds: float) -> None:
        tokens = sum(chunk.end - chunk.start for chunk in chunks)
        fitting = int(tokens * self._seconds / seconds)
        if seconds > self._seconds:
            self.step_tokens = fitting
        elif tokens > len(chunks) or tokens >= self.step_tokens:
            # A small step spends most of its time reading the weights, so it understates the rate.
            self.step_tokens = max(fitting, self.step_tokens)


def _round_robin(decoding: list[Sequence], limit: int) -> list[Sequence]:
    """Picks up to `limit` sequences, at least one per group, preferring the most often skipped."""
    seen: Counter[int] = Counter()
    rank_in_group = {}
    for sequence in sorted(decoding, key=lambda sequence: -sequence.steps_skipped):
        rank_in_group[sequence] = seen[sequence.group]
        seen[sequence.group] += 1
        sequence.steps_skipped += 1
    chosen = sorted(rank_in_group, key=rank_in_group.__getitem__)[: max(limit, len(seen))]
    for sequence in chosen:
        sequence.steps_skipped = 0
    return chosen


def share_tokens(
    running: Collection[Sequence], step_tokens: int, paced_tokens: int | None
) -> dict[Sequence, int]:
    """How many tokens each sequence computes in the next step. `running` is oldest first.

    Decoding comes first. Half of the remaining budget goes to the prompts that would finish soonest
    if their group were alone, so that a short request never waits for a long one. The other half
    goes to the oldest prompts, so that none starves.
    """
    decoding = [sequence for sequence in running if sequence.num_uncomputed == 1]
    prompts = [sequence for sequence in running if sequence.num_uncomputed > 1]
    budget = step_tokens - len(decoding)
    if paced_tokens is not None and decoding and len({each.group for each in running}) > 1:
        if len(decoding) > (limit := max(paced_tokens, _MIN_DECODE_TOKENS)):
            decoding = _round_robin(decoding, limit)
        budget = min(budget, max(paced_tokens - len(decoding), _MIN_PROMPT_TOKENS))
    counts = dict.fromkeys(running, 0) | dict.fromkeys(decoding, 1)
    soonest_first = sorted(
        prompts, key=lambda each: each.queued_behind + len(each.tokens) - each.cached_tokens
    )
    for order, reserved in ((soonest_first, budget - budget // 2), (prompts, 0)):
        for sequence in order:
            wanted = min(sequence.num_uncomputed, sequence.max_chunk) - counts[sequence]
            count = min(wanted, budget - reserved)
            counts[sequence] += count
            budget -= count
    return counts
