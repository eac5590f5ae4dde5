"""Decides what each step computes. It holds integers and queues, and no tensors."""

from collections import Counter, OrderedDict

from paddle_moe.engine.block_pool import BlockPool, block_key, root_key
from paddle_moe.engine.sequence import Chunk, Sequence

# However short a step should be, prompts get this many of its tokens.
LEAST_PROMPT_TOKENS = 32


class Scheduler:
    """Shares the batch's slots, the cache's blocks and each step's tokens among groups.

    The group with the fewest running sequences is served first. When slots or blocks run out, the
    one with the most gives up its youngest, which starts over later.
    """

    def __init__(
        self, pool: BlockPool, block_tokens: int, max_batch_size: int, max_step_tokens: int
    ) -> None:
        self.pool = pool
        self._block_tokens, self._max_step_tokens = block_tokens, max_step_tokens
        # Every running sequence must be able to decode in every step.
        self._slots = min(max_batch_size, max_step_tokens)
        self._waiting: OrderedDict[int, OrderedDict[int, Sequence]] = OrderedDict()
        self._running: dict[int, Sequence] = {}
        self._running_by_group: Counter[int] = Counter()
        self.preemptions = 0

    @property
    def queue_lengths(self) -> tuple[int, int]:
        return sum(map(len, self._waiting.values())), len(self._running)

    def add(self, sequence: Sequence) -> None:
        """The sequence must always fit the pool by itself."""
        self._waiting.setdefault(sequence.group, OrderedDict())[sequence.id] = sequence

    def remove(self, sequence: Sequence) -> None:
        self._stop_waiting(sequence)
        if self._running.pop(sequence.id, None):
            self._running_by_group[sequence.group] -= 1
            if not self._running_by_group[sequence.group]:
                del self._running_by_group[sequence.group]
        self.pool.release(reversed(sequence.blocks))  # a tail is less likely to be shared
        sequence.blocks, sequence.cached, sequence.published = [], 0, 0

    def restart(self, pool: BlockPool) -> None:
        """Has every running sequence start over in a new pool."""
        while self._running:
            self._preempt()
        self.pool = pool

    def schedule(self, shared_step_tokens: int | None = None) -> list[Chunk]:
        """The next step. Its tokens count as cached from here on.

        `shared_step_tokens` is a tighter limit for a step that several groups are waiting for.
        """
        preemptions = self.preemptions
        for sequence in list(self._running.values()):
            self._grow(sequence)
        if self._waiting and self.preemptions == preemptions:
            self._admit_waiting()
        chunks = []
        for sequence, count in self._share_tokens(shared_step_tokens).items():
            if count:
                chunks.append(Chunk(sequence, sequence.cached, sequence.cached + count))
                sequence.cached += count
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
        for at in range(len(sequence.keys), index + 1):
            tokens = sequence.tokens[at * self._block_tokens : (at + 1) * self._block_tokens]
            previous = sequence.keys[-1] if at else root_key(sequence.cache_salt)
            sequence.keys.append(block_key(previous, tokens))
        return sequence.keys[index]

    def _blocks_for(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self._block_tokens)

    def _share_tokens(self, shared_step_tokens: int | None) -> dict[Sequence, int]:
        """Decoding comes first. Half of the rest goes to the shortest prompts, so that none waits
        behind a long one, and the other half to the oldest, so that every one ends."""
        counts = {sequence: int(sequence.uncached == 1) for sequence in self._running.values()}
        prompts = [sequence for sequence, count in counts.items() if not count]
        for sequence in prompts:
            self._take_prefix(sequence, self._find_prefix(sequence))
        decoding = len(counts) - len(prompts)
        budget = self._max_step_tokens - decoding
        if shared_step_tokens is not None and decoding and len(self._running_by_group) > 1:
            budget = min(budget, max(shared_step_tokens - decoding, LEAST_PROMPT_TOKENS))
        shortest_first = sorted(prompts, key=lambda sequence: sequence.uncached)
        for order, kept in ((shortest_first, budget - budget // 2), (prompts, 0)):
            for sequence in order:
                wanted = min(sequence.uncached, sequence.max_chunk) - counts[sequence]
                count = min(wanted, budget - kept)
                counts[sequence] += count
                budget -= count
        return counts

    def _grow(self, sequence: Sequence) -> None:
        """Gives it blocks for all its tokens, unless it is pre-empted instead."""
        while sequence.id in self._running and len(sequence.blocks) < self._blocks_for(sequence):
            if self.pool.available:
                sequence.blocks.append(self.pool.take())
            else:
                self._preempt()

    def _preempt(self) -> None:
        most = max(self._running_by_group.values())
        youngest = next(
            sequence
            for sequence in reversed(self._running.values())
            if self._running_by_group[sequence.group] == most
        )
        self.remove(youngest)
        self.add(youngest)
        youngest.preempted = True
        self._waiting[youngest.group].move_to_end(youngest.id, last=False)
        self._waiting.move_to_end(youngest.group, last=False)
        self.preemptions += 1

    def _stop_waiting(self, sequence: Sequence) -> None:
        queue = self._waiting.get(sequence.group)
        if queue and queue.pop(sequence.id, None) and not queue:
            del self._waiting[sequence.group]

    def _admit_waiting(self) -> None:
        """A group is admitted only a step's worth of prompts at a time, so groups take turns."""
        prompt_tokens: Counter[int] = Counter()
        for sequence in self._running.values():
            prompt_tokens[sequence.group] += sequence.uncached
        while ready := [g for g in self._waiting if prompt_tokens[g] < self._max_step_tokens]:
            group = min(ready, key=self._running_by_group.__getitem__)
            sequence = next(iter(self._waiting[group].values()))
            # Nobody passes a sequence that does not fit, or a long one might never start.
            if not self._admit(sequence):
                return
            prompt_tokens[group] += sequence.uncached
            if group in self._waiting:
                self._waiting.move_to_end(group)

    def _admit(self, sequence: Sequence) -> bool:
        found = self._find_prefix(sequence)
        while (
            len(self._running) >= self._slots
            or self._blocks_for(sequence) - sum(map(self.pool.is_held, found)) > self.pool.available
        ):
            # With a lead of only one, the two groups would just change places.
            if max(self._running_by_group.values()) < self._running_by_group[sequence.group] + 2:
                return False
            self._preempt()
        self._stop_waiting(sequence)
        self._running[sequence.id] = sequence
        self._running_by_group[sequence.group] += 1
        self._take_prefix(sequence, found)
        self._grow(sequence)
        return True

    def _find_prefix(self, sequence: Sequence) -> list[int]:
        """The published blocks that continue what the sequence has cached."""
        found: list[int] = []
        # The last block is always computed, as its last token must give logits.
        indices = range(sequence.cached // self._block_tokens, self._blocks_for(sequence) - 1)
        for index in indices if sequence.use_prefix_cache else ():
            if (block := self.pool.find(self._key(sequence, index))) is None:
                break
            found.append(block)
        return found

    def _take_prefix(self, sequence: Sequence, found: list[int]) -> None:
        """Also after admission: a prompt with the same start may have been computed since."""
        if not found:
            return
        first = sequence.cached // self._block_tokens
        end = first + len(found)
        for block in found:
            self.pool.share(block)
        self.pool.release(reversed(sequence.blocks[first:end]))
        sequence.blocks[first:end] = found
        if not sequence.preempted:
            sequence.prefix_hit += end * self._block_tokens - sequence.cached
        sequence.cached = end * self._block_tokens
