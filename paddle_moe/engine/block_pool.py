"""Who holds which block of the KV cache, and which blocks can serve a later prompt."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def root_key(salt: str) -> bytes:
    """What comes before a sequence's first block."""
    return hashlib.sha256(b"salt " + salt.encode(errors="surrogatepass")).digest()


def block_key(previous_key: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full block by everything up to its end, so that only a whole prefix can match."""
    return hashlib.sha256(previous_key + array("i", tokens).tobytes()).digest()


class BlockPool:
    """A block takes memory once it has been written, so used blocks are handed out before new ones.

    Blocks that nobody holds keep their contents for the prefix cache. Once there are more than
    `idle_limit` of them, the oldest is reused before any new one is touched.
    """

    def __init__(self, capacity: int, idle_limit: int) -> None:
        self.capacity = capacity
        self.touched = 0
        self.idle_limit = idle_limit
        self._holders: dict[int, int] = {}
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._blocks_by_key: dict[bytes, int] = {}
        self._keys_by_block: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.capacity - len(self._holders)

    def find(self, key: bytes) -> int | None:
        return self._blocks_by_key.get(key)

    def holders(self, block: int) -> int:
        return self._holders.get(block, 0)

    def share(self, block: int) -> None:
        """Holds a block that `find` returned."""
        self._idle.pop(block, None)
        self._holders[block] = self._holders.get(block, 0) + 1

    def take(self) -> int:
        if self._blank:
            block = self._blank.pop()
        elif self.touched < self.capacity and len(self._idle) <= self.idle_limit:
            block = self.touched
            self.touched += 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._blocks_by_key[self._keys_by_block.pop(block)]
        self._holders[block] = 1
        return block

    def publish(self, block: int, key: bytes) -> None:
        if key not in self._blocks_by_key:
            self._blocks_by_key[key] = block
            self._keys_by_block[block] = key

    def release(self, blocks: Iterable[int]) -> None:
        """The blocks given first are the first to be reused."""
        for block in blocks:
            self._holders[block] -= 1
            if self._holders[block] > 0:
                continue
            del self._holders[block]
            if block in self._keys_by_block:
                self._idle[block] = None
            else:
                self._blank.append(block)
