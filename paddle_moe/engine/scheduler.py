"""Decides what each step computes. It holds integers and queues, and no tensors."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterator

from paddle_moe.engine.block_pool import BlockPool, block_key, root_key
from paddle_moe.engine.pacing import share_tokens
from paddle_moe.engine.sequence import Chunk, Sequence

# Looking up this many tokens in the prefix cache counts as computing one.
_LOOKUPS_PER_TOKEN = 256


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
        queue = self._waiting.setdefault(sequence.group, OrderedDict())
        if queue and not sequence.preempted:
            last = next(reversed(queue.values()))
            sequence.queued_behind = last.queued_behind + len(last.tokens)
        queue[sequence.id] = sequence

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
        for sequence in reversed(list(self._running.values())):
            self._preempt(sequence)
        self.pool = pool

    def schedule(self, paced_tokens: int | None = None) -> list[Chunk]:
        """The next step. Its tokens count as cached from here on.

        `paced_tokens` is a tighter limit for a step that several groups are waiting for.
        """
        preemptions = self.preemptions
        for sequence in list(self._running.values()):
            self._grow(sequence)
        if self._waiting and self.preemptions == preemptions:
            self._admit_waiting()
        running, chunks = self._running.values(), []
        for sequence in running:
            if sequence.uncached > 1:  # a prompt with the same start may have ended meanwhile
                self._take_prefix(sequence, self._find_prefix(sequence))
        for sequence, count in share_tokens(running, self._max_step_tokens, paced_tokens).items():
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

    def _grow(self, sequence: Sequence) -> None:
        """Gives it blocks for all its tokens, unless it is pre-empted instead."""
        while sequence.id in self._running and len(sequence.blocks) < self._blocks_for(sequence):
            if self.pool.available:
                sequence.blocks.append(self.pool.take())
            else:
                self._preempt(next(self._beyond_share(0)))

    def _beyond_share(self, share: int) -> Iterator[Sequence]:
        """The youngest of the largest group, again and again, until no group has over `share`."""
        counts, left = self._running_by_group.copy(), list(reversed(self._running.values()))
        while (most := max(counts.values(), default=0)) > share:
            youngest = next(sequence for sequence in left if counts[sequence.group] == most)
            left.remove(youngest)
            counts[youngest.group] -= 1
            yield youngest

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        sequence.preempted = True
        self.add(sequence)
        self._waiting[sequence.group].move_to_end(sequence.id, last=False)
        self._waiting.move_to_end(sequence.group, last=False)
        self.preemptions += 1

    def _stop_waiting(self, sequence: Sequence) -> None:
        queue = self._waiting.get(sequence.group)
        if queue and queue.pop(sequence.id, None) and not queue:
            del self._waiting[sequence.group]

    def _admit_waiting(self) -> None:
        """A group is admitted only a step's worth of prompts at a time, so groups take turns.

        If the next sequence does not fit, shorter ones may overtake it. It pre-empts those that
        came after it as soon as that makes room, so they do not delay it.
        """
        work: Counter[int] = Counter()
        for sequence in self._running.values():
            work[sequence.group] += sequence.uncached
        blocked: Sequence | None = None
        while firsts := [
            next(iter(queue.values()))
            for group, queue in self._waiting.items()
            if work[group] < self._max_step_tokens and not (blocked and blocked.group == group)
        ]:
            if blocked:
                sequence = min(firsts, key=lambda first: len(first.tokens))
            else:
                sequence = min(firsts, key=lambda first: self._running_by_group[first.group])
            if self._admit(sequence):
                work[sequence.group] += sequence.uncached + sequence.cached // _LOOKUPS_PER_TOKEN
                # Only a later request gives way, or three could pre-empt each other in a circle.
                if blocked and sequence.id > blocked.id:
                    blocked.overtakers.append(sequence.id)
            elif blocked:
                return
            else:
                blocked = sequence

    def _admit(self, sequence: Sequence) -> bool:
        found = self._find_prefix(sequence)
        if (victims := self._victims_for(sequence, found)) is None:
            return False
        for victim in victims:
            self._preempt(victim)
        self._stop_waiting(sequence)
        if sequence.group in self._waiting:
            self._waiting.move_to_end(sequence.group)
        self._running[sequence.id] = sequence
        self._running_by_group[sequence.group] += 1
        sequence.overtakers.clear()
        self._take_prefix(sequence, found)
        self._grow(sequence)
        return True

    def _victims_for(self, sequence: Sequence, found: list[int]) -> list[Sequence] | None:
        """What must be pre-empted for it to fit, or None if it cannot be made to fit."""
        sequence.overtakers = [each for each in sequence.overtakers if each in self._running]
        candidates = itertools.chain(
            (self._running[each] for each in reversed(sequence.overtakers)),
            # A group with just one more would only swap places with this one.
            self._beyond_share(self._running_by_group[sequence.group] + 1),
        )
        shared = {block for block in found if self.pool.holders(block)}
        lacking = self._blocks_for(sequence) - len(shared) - self.pool.available
        victims: list[Sequence] = []
        released: Counter[int] = Counter()
        while lacking > 0 or len(self._running) - len(victims) >= self._slots:
            if (victim := next(candidates, None)) is None:
                return None
            if victim not in victims:
                victims.append(victim)
                released.update(own := set(victim.blocks) - shared)
                lacking -= sum(released[block] == self.pool.holders(block) for block in own)
        return victims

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
