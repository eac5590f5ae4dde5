"""A request as the scheduler sees it, and the part of it that one step computes."""

import sys
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(eq=False, slots=True)
class Sequence:
    id: int
    tokens: list[int]
    use_prefix_cache: bool = True
    cache_salt: str = ""
    group: int = 0
    max_chunk: int = sys.maxsize
    cached: int = 0
    """Tokens whose keys and values are in `blocks`."""
    prefix_hit: int = 0
    """Tokens of the prompt that were found in the prefix cache."""
    preempted: bool = False
    blocks: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)
    published: int = 0
    queued_behind: int = 0
    """Tokens of its group's prompts that were waiting when it was added."""
    overtakers: list[int] = field(default_factory=list)
    """The ids of the later sequences that were admitted while it was next and did not fit."""
    steps_skipped: int = 0

    @property
    def uncached(self) -> int:
        return len(self.tokens) - self.cached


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
