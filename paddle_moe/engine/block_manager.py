"""The block tables shared by layers of one kind: full attention, or one sliding window size."""

import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from paddle_moe.engine.block_pool import BlockPool
from paddle_moe.engine.sequence import Sequence

# This many of a sequence's first blocks cover most system prompts.
_PROTECTED_BLOCKS = 64


@dataclass(slots=True)
class _BlockTable:
    first: int = 0
    """The index of `blocks[0]` in the sequence. Earlier blocks are outside the window."""
    blocks: list[int] = field(default_factory=list)
    num_published: int = 0

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)


class BlockManager:
    """Allocates, shares and frees each sequence's blocks. A prefix is measured in whole blocks."""

    def __init__(
        self, pool: BlockPool, block_size: int, window: int | None = None, max_chunk: int = 1
    ) -> None:
        self.pool, self._block_size, self._window = pool, block_size, window
        # The keys that a chunk attends to may start anywhere in a block, hence the extra block.
        self._max_held = -(-(window + max_chunk - 2) // block_size) + 1 if window else sys.maxsize
        self._tables: defaultdict[Sequence, _BlockTable] = defaultdict(_BlockTable)

    @property
    def max_length(self) -> int:
        """The longest sequence that fits the pool."""
        fits_any = self._max_held <= self.pool.capacity
        return sys.maxsize if fits_any else self.pool.capacity * self._block_size

    def block_table(self, sequence: Sequence) -> tuple[int, list[int]]:
        """The index of the first block that the sequence holds, and its blocks from there."""
        table = self._tables[sequence]
        return table.first, table.blocks

    def allocate(self, sequence: Sequence, draft_tokens: int = 0) -> bool:
        """Allocates for all the sequence's tokens, or for one chunk under a sliding window.

        Returns False if the pool ran out first.
        """
        table = self._tables[sequence]
        for _ in range(table.end, self._end_block(sequence, table.first, draft_tokens)):
            if not self.pool.available:
                return False
            table.blocks.append(self.pool.allocate())
        return True

    def trim(self, sequence: Sequence) -> None:
        """Frees the blocks outside the sliding window, and the blocks of rejected draft tokens."""
        table = self._tables[sequence]
        while table.end > self._end_block(sequence, table.first):
            self.pool.release([table.blocks.pop()])
        self._free_before(sequence, self._first_block(sequence.num_computed))

    def free(self, sequence: Sequence) -> None:
        if table := self._tables.pop(sequence, None):
            self.pool.release(reversed(table.blocks))  # a tail is less likely to be shared

    def publish(self, sequence: Sequence) -> None:
        """Adds the sequence's full blocks to the prefix cache. They must be known to be finite."""
        table, end = self._tables[sequence], sequence.num_computed // self._block_size
        for index in range(table.num_published, end) if sequence.use_prefix_cache else ():
            if index >= table.first:
                block: int | None = table.blocks[index - table.first]
            else:
                block = self.pool.find(sequence.private_hash(index))
            if block is not None:
                self.pool.set_hash(block, self._hash(sequence, index))
        table.num_published = end

    def longest_prefix(self, sequence: Sequence, limit: int) -> int:
        """The longest prefix, up to `limit`, from which the sequence could continue."""
        while True:
            needed = self._indices_to_share(sequence, limit)
            missing = (i for i in needed if self.pool.find(self._hash(sequence, i)) is None)
            if (index := next(missing, None)) is None:
                return limit
            limit = index  # every prefix between the two would need that block too

    def take_prefix(self, sequence: Sequence, prefix: int) -> None:
        """Gives the sequence the blocks of a cached prefix, replacing any that it has."""
        table, found = self._tables[sequence], self._prefix_blocks(sequence, prefix)
        for block in found:
            self.pool.share(block)
        self._free_before(sequence, self._first_block(prefix * self._block_size))
        replaced = slice(prefix - len(found) - table.first, prefix - table.first)
        self.pool.release(reversed(table.blocks[replaced]))
        table.blocks[replaced] = found

    def victims_needed(self, sequence: Sequence, prefix: int, candidates: list[Sequence]) -> int:
        """How many of the candidates, in order, must be preempted for a waiting sequence to fit.

        The result exceeds `len(candidates)` if preempting them all would not be enough.
        """
        shared = set(filter(self.pool.ref_count, self._prefix_blocks(sequence, prefix)))
        first = self._first_block(prefix * self._block_size)
        lacking = self._end_block(sequence, first) - first - len(shared) - self.pool.available
        released: Counter[int] = Counter()
        for count, victim in enumerate(candidates):
            if lacking <= 0:
                return count
            released.update(own := set(self._tables[victim].blocks) - shared)
            lacking -= sum(released[block] == self.pool.ref_count(block) for block in own)
        return len(candidates) + (lacking > 0)

    def _first_block(self, position: int) -> int:
        """The index of the first block that the token at `position` attends to."""
        return max(position + 1 - self._window, 0) // self._block_size if self._window else 0

    def _end_block(self, sequence: Sequence, first: int, draft_tokens: int = 0) -> int:
        needed = -(-(len(sequence.tokens) + draft_tokens) // self._block_size)
        return min(needed, first + self._max_held)

    def _indices_to_share(self, sequence: Sequence, prefix: int) -> range:
        first = self._first_block(prefix * self._block_size)
        return range(max(first, sequence.num_computed // self._block_size), prefix)

    def _prefix_blocks(self, sequence: Sequence, prefix: int) -> list[int]:
        indices = self._indices_to_share(sequence, prefix)
        found = (self.pool.find(self._hash(sequence, index)) for index in indices)
        return [block for block in found if block is not None]

    def _free_before(self, sequence: Sequence, first: int) -> None:
        table = self._tables[sequence]
        if first <= table.first:
            return
        left = table.blocks[: first - table.first]
        # A long prompt's window passes blocks before any logits have shown them to be finite.
        # Until `publish`, they stay in the pool under a hash that no other sequence looks for.
        for index, block in enumerate(left, table.first) if sequence.use_prefix_cache else ():
            is_full = index < sequence.num_computed // self._block_size
            if is_full and index >= table.num_published and not self.pool.has_hash(block):
                self.pool.set_hash(block, sequence.private_hash(index))
        self.pool.release(left)
        table.first, table.blocks = first, table.blocks[len(left) :]
        # Other prompts are likeliest to share the start, so a long one must not evict its own.
        protected = min(first, _PROTECTED_BLOCKS, self.pool.idle_limit // 2)
        for index in reversed(range(protected if sequence.use_prefix_cache else 0)):
            self.pool.evict_last(sequence.private_hash(index))
            self.pool.evict_last(self._hash(sequence, index))

    def _hash(self, sequence: Sequence, index: int) -> bytes:
        return sequence.block_hash(index, self._block_size)
