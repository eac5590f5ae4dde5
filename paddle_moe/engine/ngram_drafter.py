"""Prompt lookup: drafts the tokens that followed an earlier occurrence of the latest n-gram."""

from collections import defaultdict
from collections.abc import Mapping

from paddle_moe.engine.sequence import Sequence

# When a long match breaks off, as at an edit, the copy may resume within this many tokens.
_EDIT_TOKENS = 4


class NgramMatcher:
    """One sequence's n-gram index. The longer the match, the more draft tokens it proposes."""

    def __init__(self, ngram_size: int, max_drafts: int) -> None:
        self._size, self._max_drafts = ngram_size, max_drafts
        self._ngram_ends: dict[int, int] = {}
        self.num_indexed = 0
        self._distance = self._steps_to_resume = 0

    def propose(self, tokens: list[int]) -> list[int]:
        """`tokens` must only have grown since the last call."""
        size, length = self._size, len(tokens)
        for end in range(max(self.num_indexed, size), length):
            self._ngram_ends[hash(tuple(tokens[end - size : end]))] = end
        self.num_indexed = length
        latest = length - self._ngram_ends.get(hash(tuple(tokens[-size:])), length)
        # The passage that is being copied is a candidate too, as its match may be the longer one.
        distances = [self._distance, latest]
        if resuming := self._steps_to_resume > 0:
            distances += range(max(self._distance - _EDIT_TOKENS, 1), self._distance + _EDIT_TOKENS)
        matched, distance = max((self._match_length(tokens, each), each) for each in distances)
        count = matched - size + 1
        is_long = count == self._max_drafts
        self._steps_to_resume = _EDIT_TOKENS if is_long else self._steps_to_resume - 1
        if resuming and matched:
            count = self._max_drafts
        if count > 0:
            self._distance = distance
        return [tokens[i % distance - distance] for i in range(count)]

    def _match_length(self, tokens: list[int], distance: int) -> int:
        """Counts the last tokens that repeat `distance` earlier, as far as a full draft needs."""
        limit = min(len(tokens) - distance, self._size + self._max_drafts - 1) if distance else 0
        return next((n for n in range(limit) if tokens[-1 - n] != tokens[-1 - n - distance]), limit)


class NgramDrafter:
    def __init__(self, ngram_size: int, max_drafts: int) -> None:
        self._matchers: dict[Sequence, NgramMatcher] = defaultdict(
            lambda: NgramMatcher(ngram_size, max_drafts)
        )

    def propose(self, limits: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        return {
            sequence: self._matchers[sequence].propose(sequence.tokens)[:limit]
            for sequence, limit in limits.items()
        }

    def rollback(self, sequence: Sequence, length: int) -> None:
        # Draft tokens are never indexed, so rejecting them leaves the index as it is.
        if sequence in self._matchers and length < self._matchers[sequence].num_indexed:
            del self._matchers[sequence]
