"""Reference counts for the blocks of a KV cache, and the prefix cache's index of them."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """Reuses freed blocks before untouched ones, as on CPU a block takes memory once written.

    A block with a hash and no references is idle: it keeps its contents for the prefix cache. When
    more than `idle_limit` are idle, the oldest is evicted before an untouched block is used.
    """

    def __init__(self, capacity: int, idle_limit: int) -> None:
        self.capacity, self.idle_limit = capacity, idle_limit
        self.touched = 0
        self._ref_counts: dict[int, int] = {}
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._blocks_by_hash: dict[bytes, int] = {}
        self._hashes_by_block: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.capacity - len(self._ref_counts)

    def ref_count(self, block: int) -> int:
        return self._ref_counts.get(block, 0)

    def find(self, block_hash: bytes) -> int | None:
        return self._blocks_by_hash.get(block_hash)

    def has_hash(self, block: int) -> bool:
        return block in self._hashes_by_block

    def share(self, block: int) -> None:
        """Takes a reference to a block that `find` returned."""
        self._idle.pop(block, None)
        self._ref_counts[block] = self.ref_count(block) + 1

    def allocate(self) -> int:
        if self._free:
            block = self._free.pop()
        elif self.touched < self.capacity and len(self._idle) <= self.idle_limit:
            block = self.touched
            self.touched += 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._blocks_by_hash[self._hashes_by_block.pop(block)]
        self._ref_counts[block] = 1
        return block

    def set_hash(self, block: int, block_hash: bytes) -> None:
        """Replaces the block's hash. If another block has that hash, this block gets none."""
        if block in self._hashes_by_block:
            del self._blocks_by_hash[self._hashes_by_block.pop(block)]
        if self._blocks_by_hash.setdefault(block_hash, block) == block:
            self._hashes_by_block[block] = block_hash
        else:
            self._free_if_idle(block)

    def forget(self, block_hash: bytes) -> None:
        """Takes a block out of the prefix cache, if it is there."""
        if (block := self._blocks_by_hash.pop(block_hash, None)) is not None:
            del self._hashes_by_block[block]
            self._free_if_idle(block)

    def _free_if_idle(self, block: int) -> None:
        if block in self._idle:
            del self._idle[block]
            self._free.append(block)

    def evict_last(self, block_hash: bytes) -> None:
        if (block := self.find(block_hash)) is not None and block in self._idle:
            self._idle.move_to_end(block)

    def release(self, blocks: Iterable[int]) -> None:
        """Drops a reference to each block. Blocks are later evicted in the order given."""
        for block in blocks:
            self._ref_counts[block] -= 1
            if self._ref_counts[block] > 0:
                continue
            del self._ref_counts[block]
            if block in self._hashes_by_block:
                self._idle[block] = None
            else:
                self._free.append(block)
