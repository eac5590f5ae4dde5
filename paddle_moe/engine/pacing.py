"""How many tokens a step computes, and for which of the running sequences."""

from collections import Counter
from collections.abc import Collection

from paddle_moe.engine.sequence import Chunk, Sequence

# However short a step should be, it has this many tokens for prompts, and this many for decoding.
_LEAST_PROMPT_TOKENS, _LEAST_DECODE_TOKENS = 32, 8
# Steps vary, and grow longer with the context, so the aim is below the limit.
_SHARE_OF_LIMIT = 0.6


class Pacer:
    """Keeps steps short while streams wait for them, on a fast machine and on a slow one."""

    def __init__(self, limit_seconds: float) -> None:
        self._seconds = _SHARE_OF_LIMIT * limit_seconds
        self.step_tokens = _LEAST_PROMPT_TOKENS
        """What a step can compute in that time, going by the latest ones."""

    def record(self, chunks: list[Chunk], seconds: float) -> None:
        tokens = sum(chunk.end - chunk.start for chunk in chunks)
        fitting = int(tokens * self._seconds / seconds)
        if seconds > self._seconds:
            self.step_tokens = fitting
        elif tokens > len(chunks) or tokens >= self.step_tokens:
            # A small step spends most of its time reading the weights, so it understates the rate.
            self.step_tokens = max(fitting, self.step_tokens)


def _in_turn(decoding: list[Sequence], limit: int) -> list[Sequence]:
    """One of each group, and up to `limit` in all. Those that were left out last time go first."""
    seen: Counter[int] = Counter()
    places = {}
    for sequence in sorted(decoding, key=lambda sequence: -sequence.steps_skipped):
        places[sequence] = seen[sequence.group]
        seen[sequence.group] += 1
        sequence.steps_skipped += 1
    chosen = sorted(places, key=places.__getitem__)[: max(limit, len(seen))]
    for sequence in chosen:
        sequence.steps_skipped = 0
    return chosen


def share_tokens(
    running: Collection[Sequence], step_tokens: int, paced_tokens: int | None
) -> dict[Sequence, int]:
    """Each sequence's tokens in the next step. `running` is oldest first, and `paced_tokens` is a
    tighter limit for a step that several groups are waiting for.

    Decoding comes first. Half of the rest goes to the prompts that would end soonest if their group
    were alone, so that a short request waits for no long one. The other half goes to the oldest, so
    that every one ends.
    """
    decoding = [sequence for sequence in running if sequence.uncached == 1]
    prompts = [sequence for sequence in running if sequence.uncached > 1]
    budget = step_tokens - len(decoding)
    if paced_tokens is not None and decoding and len({each.group for each in running}) > 1:
        if len(decoding) > (limit := max(paced_tokens, _LEAST_DECODE_TOKENS)):
            decoding = _in_turn(decoding, limit)
        budget = min(budget, max(paced_tokens - len(decoding), _LEAST_PROMPT_TOKENS))
    counts = dict.fromkeys(running, 0) | dict.fromkeys(decoding, 1)
    soonest_first = sorted(
        prompts, key=lambda each: each.queued_behind + len(each.tokens) - each.prefix_hit
    )
    for order, kept in ((soonest_first, budget - budget // 2), (prompts, 0)):
        for sequence in order:
            wanted = min(sequence.uncached, sequence.max_chunk) - counts[sequence]
            count = min(wanted, budget - kept)
            counts[sequence] += count
            budget -= count
    return counts
