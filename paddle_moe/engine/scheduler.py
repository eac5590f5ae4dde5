"""Decides what each step computes. It holds integers and queues, and no tensors."""

from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator

from paddle_moe.engine.block_manager import BlockManager
from paddle_moe.engine.pacing import share_tokens
from paddle_moe.engine.sequence import Chunk, Sequence
from paddle_moe.engine.state_manager import StateManager

Manager = BlockManager | StateManager

# For the admission budget, this many tokens of prefix hits cost as much as one computed token.
_HITS_PER_COMPUTED_TOKEN = 256


def _common_prefix(managers: Collection[Manager], sequence: Sequence, limit: int) -> int:
    while True:
        found = min((each.longest_prefix(sequence, limit) for each in managers), default=limit)
        if found == limit:
            return limit
        limit = found


class Scheduler:
    """Shares the batch's slots, the cache's blocks and each step's tokens fairly among groups.

    A group is the prompts of one call. The group with the fewest running sequences is admitted
    first. When slots or blocks run out, the newest sequence of the largest group is preempted, and
    recomputed later.
    """

    def __init__(
        self,
        managers: Collection[Manager],
        block_size: int,
        max_batch_size: int,
        max_step_tokens: int,
    ) -> None:
        self.managers = managers
        self._block_size, self._max_step_tokens = block_size, max_step_tokens
        # Every running sequence must be able to decode in every step.
        self._slots = min(max_batch_size, max_step_tokens)
        self._waiting: OrderedDict[int, OrderedDict[int, Sequence]] = OrderedDict()
        self._running: dict[int, Sequence] = {}
        self.preemptions = 0

    @property
    def queue_lengths(self) -> tuple[int, int]:
        """The numbers of waiting and of running sequences."""
        return sum(map(len, self._waiting.values())), len(self._running)

    def add(self, sequence: Sequence) -> None:
        """The sequence must never grow past any manager's `max_length`."""
        queue = self._waiting.setdefault(sequence.group, OrderedDict())
        if queue and not sequence.preempted:
            last = next(reversed(queue.values()))
            sequence.queued_behind = last.queued_behind + len(last.tokens)
        queue[sequence.id] = sequence

    def remove(self, sequence: Sequence) -> None:
        self._stop_waiting(sequence)
        self._running.pop(sequence.id, None)
        for manager in self.managers:
            manager.free(sequence)
        sequence.num_computed = 0

    def preempt_all(self) -> None:
        for sequence in reversed(list(self._running.values())):
            self._preempt(sequence)

    def schedule(self, paced_tokens: int | None = None) -> list[Chunk]:
        """Plans the next step, whose tokens count as computed from here on.

        `paced_tokens` is a tighter token limit for a step that several groups are waiting for.
        """
        preemptions, running, chunks = self.preemptions, self._running.values(), []
        for sequence in running:
            for manager in self.managers:
                manager.trim(sequence)
            if sequence.num_uncomputed > 1:  # another prompt may have published more of its prefix
                self._take_prefix(sequence, self._longest_cached_prefix(sequence))
        for sequence in list(running):
            while sequence.id in self._running and not self._allocate(sequence):
                self._preempt(next(self._above_share(0)))
        if self._waiting and self.preemptions == preemptions:
            self._admit_waiting()
        for sequence, count in share_tokens(running, self._max_step_tokens, paced_tokens).items():
            if count:
                chunks.append(Chunk(sequence, sequence.num_computed, sequence.num_computed + count))
                sequence.num_computed += count
        return chunks

    def reserve_drafts(self, sequence: Sequence, wanted: int) -> int:
        """Allocates for up to `wanted` draft tokens without preempting. Returns how many fit."""
        return next((n for n in range(wanted, 0, -1) if self._allocate(sequence, n)), 0)

    def publish(self, sequence: Sequence) -> None:
        for manager in self.managers:
            manager.publish(sequence)

    def _allocate(self, sequence: Sequence, draft_tokens: int = 0) -> bool:
        return all(manager.allocate(sequence, draft_tokens) for manager in self.managers)

    def _group_sizes(self) -> Counter[int]:
        return Counter(sequence.group for sequence in self._running.values())

    def _above_share(self, share: int) -> Iterator[Sequence]:
        """Running sequences in the order of preemption, until no group has more than `share`."""
        sizes, newest_first = self._group_sizes(), list(reversed(self._running.values()))
        while (largest := max(sizes.values(), default=0)) > share:
            victim = next(each for each in newest_first if sizes[each.group] == largest)
            newest_first.remove(victim)
            sizes[victim.group] -= 1
            yield victim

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
        """Admits at most a step's worth of prompt tokens from each group, so groups take turns.

        If the next sequence does not fit, shorter sequences may overtake it. They are preempted as
        soon as that makes room for it, so they do not delay it.
        """
        pending_tokens: Counter[int] = Counter()
        for sequence in self._running.values():
            pending_tokens[sequence.group] += sequence.num_uncomputed
        blocked: Sequence | None = None
        while first_in_line := [
            next(iter(queue.values()))
            for group, queue in self._waiting.items()
            if pending_tokens[group] < self._max_step_tokens
            and not (blocked and blocked.group == group)
        ]:
            sizes = self._group_sizes()
            sequence = min(
                first_in_line, key=lambda each: len(each.tokens) if blocked else sizes[each.group]
            )
            if self._admit(sequence, sizes[sequence.group]):
                hits = sequence.num_computed // _HITS_PER_COMPUTED_TOKEN
                pending_tokens[sequence.group] += sequence.num_uncomputed + hits
                # Only a later request gives way, or three could preempt each other in a cycle.
                if blocked and sequence.id > blocked.id:
                    blocked.overtakers.append(sequence.id)
            elif blocked:
                return
            else:
                blocked = sequence

    def _admit(self, sequence: Sequence, group_size: int) -> bool:
        sequence.overtakers = [each for each in sequence.overtakers if each in self._running]
        overtakers = (self._running[each] for each in reversed(sequence.overtakers))
        # A group that has only one more sequence would just swap places with this one.
        candidates = list(dict.fromkeys([*overtakers, *self._above_share(group_size + 1)]))
        if (victims := len(self._running) + 1 - self._slots) > len(candidates):
            return False
        prefix = self._longest_cached_prefix(sequence)
        for manager in self.managers:
            victims = max(victims, manager.victims_needed(sequence, prefix, candidates))
        if victims > len(candidates):
            return False
        for victim in candidates[:victims]:
            self._preempt(victim)
        self._stop_waiting(sequence)
        if sequence.group in self._waiting:
            self._waiting.move_to_end(sequence.group)
        self._running[sequence.id] = sequence
        sequence.overtakers.clear()
        self._take_prefix(sequence, prefix)
        return self._allocate(sequence)

    def _longest_cached_prefix(self, sequence: Sequence) -> int:
        """The longest prefix, in blocks, that is cached for every kind of layer."""
        # The last token is always computed, as it must give logits.
        prefix = (len(sequence.tokens) - 1) // self._block_size if sequence.use_prefix_cache else 0
        paged = [manager for manager in self.managers if isinstance(manager, BlockManager)]
        sequence.branch_block = prefix = _common_prefix(paged, sequence, prefix)
        if len(paged) < len(self.managers):
            return _common_prefix(self.managers, sequence, prefix)
        return prefix

    def _take_prefix(self, sequence: Sequence, prefix: int) -> None:
        if prefix * self._block_size <= sequence.num_computed:
            return
        for manager in self.managers:
            manager.take_prefix(sequence, prefix)
        if not sequence.preempted:
            sequence.cached_tokens += prefix * self._block_size - sequence.num_computed
        sequence.num_computed = prefix * self._block_size
