"""The slots that hold recurrent layers' state, and the snapshots that serve prefix hits.

A state cannot be rewound, so it is stored wherever a sequence may go on from: after a step's last
token, after each draft token, and at a few block boundaries for the prefix cache.
"""

import sys
from dataclasses import dataclass, field

from paddle_moe.decoder.plan import NO_SLOT
from paddle_moe.engine.block_pool import BlockPool
from paddle_moe.engine.sequence import Chunk, Sequence

# A chat template may write a prompt's last tokens differently once the turn has been answered.
_GENERATION_PROMPT_TOKENS = 16


@dataclass(slots=True)
class _Slots:
    """What one sequence holds. A length is the number of tokens that a state has seen."""

    prompt_length: int
    own: int = NO_SLOT
    """The slot that it updates in place."""
    current: int = NO_SLOT
    """The state that its next step starts from: `own`, a snapshot, or an accepted draft's."""
    written: dict[int, int] = field(default_factory=dict)
    """The slots that its latest step writes, by length."""
    for_drafts: list[int] = field(default_factory=list)
    unpublished: list[int] = field(default_factory=list)
    """The lengths of its snapshots that are not yet known to be finite."""
    answer_snapshot: bytes = b""
    """The hash of the latest snapshot in its answer, which the next one replaces."""


class StateManager:
    """Does for recurrent state what `BlockManager` does for blocks. A pool's block is a slot."""

    max_length = sys.maxsize

    def __init__(self, pool: BlockPool, block_size: int) -> None:
        self.pool, self._block_size = pool, block_size
        self._slots: dict[Sequence, _Slots] = {}

    def allocate(self, sequence: Sequence, draft_tokens: int = 0) -> bool:
        slots = self._slots_of(sequence)
        missing = (slots.own == NO_SLOT) + draft_tokens - len(slots.for_drafts)
        if missing > self.pool.available:
            return False
        slots.for_drafts += [self.pool.allocate() for _ in range(missing)]
        if slots.own == NO_SLOT:
            slots.own = slots.for_drafts.pop()
        return True

    def prepare(self, chunk: Chunk) -> None:
        """Chooses the slots that the chunk writes. A snapshot is skipped if the pool is full."""
        sequence, slots = chunk.sequence, self._slots[chunk.sequence]
        for length in range(chunk.end + 1, chunk.end + 1 + len(chunk.drafts)):
            slots.written[length] = slots.for_drafts.pop()
        for length in self._snapshot_lengths(chunk):
            if length not in slots.written:
                if not self.pool.available:
                    continue
                slots.written[length] = self.pool.allocate()
            self.pool.set_hash(slots.written[length], sequence.private_hash(length))
            slots.unpublished.append(length)
        slots.written.setdefault(chunk.end, slots.own)

    def state_slots(self, sequence: Sequence) -> tuple[int, dict[int, int]]:
        """The slot that the prepared chunk reads, and those that it writes, by length."""
        slots = self._slots[sequence]
        return slots.current, slots.written

    def trim(self, sequence: Sequence) -> None:
        """Goes on from the last step's last accepted token, and lets go of its other slots."""
        slots = self._slots[sequence]
        if not slots.written:
            return
        while slots.unpublished and slots.unpublished[-1] > sequence.num_computed:
            self.pool.forget(sequence.private_hash(slots.unpublished.pop()))
        current = slots.written.pop(sequence.num_computed)
        self._release_all_but_own(slots)
        slots.current = current

    def free(self, sequence: Sequence) -> None:
        if slots := self._slots.pop(sequence, None):
            for length in slots.unpublished:
                self.pool.forget(sequence.private_hash(length))
            self._release_all_but_own(slots)
            self.pool.release({slots.own} - {NO_SLOT})

    def publish(self, sequence: Sequence) -> None:
        """Adds the sequence's snapshots to the prefix cache. They must be known to be finite."""
        slots = self._slots[sequence]
        while slots.unpublished and slots.unpublished[0] <= sequence.num_computed:
            length = slots.unpublished.pop(0)
            if (slot := self.pool.find(sequence.private_hash(length))) is None:
                continue
            prefix_hash = self._hash(sequence, length // self._block_size)
            self.pool.set_hash(slot, prefix_hash)
            if length > slots.prompt_length and self.pool.has_hash(slot):
                self.pool.forget(slots.answer_snapshot)
                slots.answer_snapshot = prefix_hash

    def longest_prefix(self, sequence: Sequence, limit: int) -> int:
        computed = min(sequence.num_computed // self._block_size, limit)
        prefixes = range(limit, computed, -1)
        return next((n for n in prefixes if self._snapshot(sequence, n) is not None), computed)

    def take_prefix(self, sequence: Sequence, prefix: int) -> None:
        slots, snapshot = self._slots_of(sequence), self._snapshot(sequence, prefix)
        assert snapshot is not None
        self.pool.share(snapshot)
        self._release_all_but_own(slots)
        slots.current = snapshot

    def victims_needed(self, sequence: Sequence, prefix: int, candidates: list[Sequence]) -> int:
        """Each victim frees at least its own slot."""
        snapshot = self._snapshot(sequence, prefix) if prefix else None
        is_idle = snapshot is not None and not self.pool.ref_count(snapshot)
        return max(1 + is_idle - self.pool.available, 0)

    def _slots_of(self, sequence: Sequence) -> _Slots:
        if sequence not in self._slots:
            self._slots[sequence] = _Slots(len(sequence.tokens))
        return self._slots[sequence]

    def _snapshot_lengths(self, chunk: Chunk) -> list[int]:
        """Later prompts are likely to leave this sequence where it left earlier ones, or at the
        end of its prompt, or at the end of its answer."""
        sequence, size = chunk.sequence, self._block_size
        if not sequence.use_prefix_cache:
            return []
        prompt_length = self._slots[sequence].prompt_length
        in_prompt = sequence.branch_block, (prompt_length - _GENERATION_PROMPT_TOKENS) // size
        boundaries = range(chunk.start // size + 1, (chunk.start + chunk.rows) // size + 1)
        return [n * size for n in boundaries if n in in_prompt or n * size > prompt_length]

    def _release_all_but_own(self, slots: _Slots) -> None:
        held = slots.current, *slots.written.values()
        self.pool.release(slot for slot in held if slot not in (NO_SLOT, slots.own))
        self.pool.release(slots.for_drafts)
        slots.written, slots.for_drafts = {}, []

    def _snapshot(self, sequence: Sequence, prefix: int) -> int | None:
        return self.pool.find(self._hash(sequence, prefix))

    def _hash(self, sequence: Sequence, prefix: int) -> bytes:
        return sequence.block_hash(prefix - 1, self._block_size)
