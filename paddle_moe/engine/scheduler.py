"""Decides what each step computes. It holds integers and queues, and no tensors."""

import sys
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from paddle_moe.engine.block_pool import BlockPool, block_key


@dataclass(eq=False, slots=True)
class Sequence:
    id: int
    tokens: list[int]
    use_prefix_cache: bool = True
    max_chunk: int = sys.maxsize
    cached: int = 0
    """Tokens whose keys and values are in `blocks`."""
    prefix_hit: int | None = None
    """Tokens found in the prefix cache when it first ran."""
    blocks: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)
    published: int = 0


class Chunk(NamedTuple):
    """Tokens [start, end) of a sequence: a prompt, a part of one, or the latest token."""

    sequence: Sequence
    start: int
    end: int
    drafts: tuple[int, ...] = ()
    """Guesses that follow them in the step, and are not part of the sequence."""

    @property
    def rows(self) -> int:
        return self.end - self.start + len(self.drafts)


class Scheduler:
    """First come, first served. When blocks run out, the youngest sequence starts over later."""

    def __init__(
        self, pool: BlockPool, block_tokens: int, max_batch_size: int, max_step_tokens: int
    ) -> None:
        self.pool = pool
        self._block_tokens = block_tokens
        self._max_batch_size, self._max_step_tokens = max_batch_size, max_step_tokens
        self._waiting: OrderedDict[int, Sequence] = OrderedDict()
        self._running: dict[int, Sequence] = {}
        self.preemptions = 0

    @property
    def queue_lengths(self) -> tuple[int, int]:
        return len(self._waiting), len(self._running)

    def add(self, sequence: Sequence) -> None:
        """The sequence must always fit the pool by itself."""
        self._waiting[sequence.id] = sequence

    def remove(self, sequence: Sequence) -> None:
        self._waiting.pop(sequence.id, None)
        self._running.pop(sequence.id, None)
        self.pool.release(reversed(sequence.blocks))  # a tail is less likely to be shared
        sequence.blocks, sequence.cached, sequence.published = [], 0, 0

    def schedule(self) -> list[Chunk]:
        """The next step. Its tokens count as cached from here on."""
        chunks: list[Chunk] = []
        budget = self._max_step_tokens
        preemptions = self.preemptions
        # Only the youngest can be in the middle of its prompt, so a long one delays nobody's token.
        running = iter(list(self._running.values()))
        while budget > 0:
            sequence = next(running, None)
            if sequence is None and self.preemptions == preemptions:
                sequence = self._admit()
            if sequence is None or not self._grow(sequence):
                break
            end = min(len(sequence.tokens), sequence.cached + min(budget, sequence.max_chunk))
            chunks.append(Chunk(sequence, sequence.cached, end))
            budget -= end - sequence.cached
            sequence.cached = end
        return chunks

    def room_after(self, sequence: Sequence, wanted: int) -> int:
        """How many more tokens, up to `wanted`, its blocks hold once it has taken free ones."""
        needed = len(sequence.tokens) + wanted
        while len(sequence.blocks) * self._block_tokens < needed and self.pool.available:
            sequence.blocks.append(self.pool.take())
        return min(wanted, len(sequence.blocks) * self._block_tokens - len(sequence.tokens))

    def publish(self, sequence: Sequence) -> None:
        """Offers the sequence's full blocks to later prompts. Call it once they are known good."""
        while (
            sequence.use_prefix_cache and sequence.published < sequence.cached // self._block_tokens
        ):
            self.pool.publish(
                sequence.blocks[sequence.published], self._key(sequence, sequence.published)
            )
            sequence.published += 1

    def _key(self, sequence: Sequence, index: int) -> bytes:
        if index == len(sequence.keys):
            tokens = sequence.tokens[index * self._block_tokens : (index + 1) * self._block_tokens]
            sequence.keys.append(block_key(sequence.keys[-1] if index else b"", tokens))
        return sequence.keys[index]

    def _blocks_for(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self._block_tokens)

    def _grow(self, sequence: Sequence) -> bool:
        """Gives it blocks for all its tokens; false if it has been pre-empted instead."""
        while sequence.id in self._running and len(sequence.blocks) < self._blocks_for(sequence):
            if self.pool.available:
                sequence.blocks.append(self.pool.take())
                continue
            youngest = next(reversed(self._running.values()))
            self.remove(youngest)
            self.add(youngest)
            self._waiting.move_to_end(youngest.id, last=False)
            self.preemptions += 1
        return sequence.id in self._running

    def _admit(self) -> Sequence | None:
        if not self._waiting or len(self._running) >= self._max_batch_size:
            return None
        sequence = next(iter(self._waiting.values()))
        found: list[int] = []
        # The last block is always computed, as its last token must give logits.
        while sequence.use_prefix_cache and len(found) < self._blocks_for(sequence) - 1:
            block = self.pool.find(self._key(sequence, len(found)))
            if block is None:
                break
            found.append(block)
        if self._blocks_for(sequence) - sum(map(self.pool.is_held, found)) > self.pool.available:
            return None
        for block in found:
            self.pool.share(block)
        sequence.blocks, sequence.published = found, len(found)
        sequence.cached = len(found) * self._block_tokens
        if sequence.prefix_hit is None:
            sequence.prefix_hit = sequence.cached
        self._running[sequence.id] = self._waiting.pop(sequence.id)
        return sequence
