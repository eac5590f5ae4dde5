"""A request as the scheduler sees it, and the part of it that one step computes."""

import hashlib
import sys
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(eq=False, slots=True)
class Sequence:
    id: int
    tokens: list[int]
    use_prefix_cache: bool = True
    cache_salt: str = ""
    group: int = 0
    max_length: int = sys.maxsize
    """The request ends when its prompt and output together have this many tokens."""
    max_chunk: int = sys.maxsize
    num_computed: int = 0
    """Tokens that have been through the model, in a step or through a prefix hit."""
    cached_tokens: int = 0
    """Tokens of the prompt that were found in the prefix cache."""
    branch_block: int = 0
    """The number of its first blocks that an earlier sequence had too."""
    preempted: bool = False
    queued_behind: int = 0
    """The prompt tokens of its group that were waiting when this sequence was added."""
    overtakers: list[int] = field(default_factory=list)
    """The ids of later sequences that were admitted while it was first in line and did not fit."""
    steps_skipped: int = 0
    _block_hashes: list[bytes] = field(default_factory=list)

    @property
    def num_uncomputed(self) -> int:
        return len(self.tokens) - self.num_computed

    def block_hash(self, index: int, block_size: int) -> bytes:
        """Hashes the salt and all tokens up to a block's end, so only a whole prefix matches."""
        hashes = self._block_hashes
        for block in range(len(hashes), index + 1):
            parent = hashes[-1] if hashes else _salt_hash(self.cache_salt)
            tokens = array("i", self.tokens[block * block_size : (block + 1) * block_size])
            hashes.append(hashlib.sha256(parent + tokens.tobytes()).digest())
        return hashes[index]

    def private_hash(self, index: int) -> bytes:
        """Keeps a block in a pool, where no other sequence looks for it."""
        return b"%d %d" % (self.id, index)


def _salt_hash(salt: str) -> bytes:
    return hashlib.sha256(b"salt " + salt.encode(errors="surrogatepass")).digest()


class Chunk(NamedTuple):
    """Tokens [start, end) of a sequence: a prompt, a part of one, or the latest token."""

    sequence: Sequence
    start: int
    end: int
    drafts: tuple[int, ...] = ()
    """Draft tokens that follow `end`. The step verifies them before they join the sequence."""

    @property
    def rows(self) -> int:
        return self.end - self.start + len(self.drafts)

    @property
    def reaches_end(self) -> bool:
        return self.end == len(self.sequence.tokens)
