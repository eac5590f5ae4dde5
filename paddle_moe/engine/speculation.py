"""Speculative decoding: a drafter proposes tokens, and the step verifies them as extra rows."""

from collections.abc import Mapping
from typing import Protocol

from paddle_moe.engine.ngram_drafter import NgramDrafter
from paddle_moe.engine.options import Options
from paddle_moe.engine.scheduler import Scheduler
from paddle_moe.engine.sequence import Chunk, Sequence

# Draft tokens are nearly free only while a step is bound by reading the weights.
MAX_ROWS_WITH_DRAFTS = 16


class Drafter(Protocol):
    def propose(self, limits: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """Returns up to `limits[sequence]` draft tokens to follow each sequence."""

    def rollback(self, sequence: Sequence, length: int) -> None:
        """Drops its state for tokens from `length` on. A request that ends is rolled back to 0."""


def make_drafter(options: Options) -> Drafter | None:
    if not options.speculate_method:
        return None
    return NgramDrafter(options.speculate_max_ngram_size, options.speculate_max_draft_token_num)


def add_drafts(
    chunks: list[Chunk], drafter: Drafter, scheduler: Scheduler, max_step_tokens: int
) -> list[Chunk]:
    """Shares the step's spare rows evenly among the sequences that sample a token in it."""
    spare = min(MAX_ROWS_WITH_DRAFTS, max_step_tokens) - sum(chunk.rows for chunk in chunks)
    limits = {
        sequence: limit
        for sequence in (chunk.sequence for chunk in chunks if chunk.reaches_end)
        if (limit := min(spare, sequence.max_length - len(sequence.tokens) - 1)) > 0
    }
    proposals, drafts = drafter.propose(limits), {}
    for index, (sequence, tokens) in enumerate(proposals.items()):
        share = -(-spare // (len(proposals) - index))
        count = scheduler.reserve_drafts(sequence, min(share, len(tokens)))
        drafts[sequence], spare = tuple(tokens[:count]), spare - count
    return [chunk._replace(drafts=drafts.get(chunk.sequence, ())) for chunk in chunks]
