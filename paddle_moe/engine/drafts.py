"""Guesses a sequence's next tokens from an earlier place where its last few appeared."""

# After a long repeat breaks off, one token that matches this near counts as taking it up again.
_EDIT_TOKENS = 4


class Drafter:
    """A guess is as long as the repeat behind it, so that a chance repeat costs one token."""

    def __init__(self, ngram_size: int, most: int) -> None:
        self._size, self._most = ngram_size, most
        self._latest_ends: dict[int, int] = {}
        self._indexed = ngram_size
        self._distance = self._steps_to_resume = 0

    def propose(self, tokens: list[int]) -> list[int]:
        """`tokens` must only have grown since the last call."""
        size, length = self._size, len(tokens)
        for end in range(self._indexed, length):
            self._latest_ends[hash(tuple(tokens[end - size : end]))] = end
        self._indexed = max(length, size)
        latest = length - self._latest_ends.get(hash(tuple(tokens[-size:])), length)
        # The passage that is being followed wins over a later place that shares a few tokens.
        distances = [self._distance, latest]
        if resuming := self._steps_to_resume > 0:
            distances += range(max(self._distance - _EDIT_TOKENS, 1), self._distance + _EDIT_TOKENS)
        matched, distance = max((self._repeated(tokens, each), each) for each in distances)
        count = matched - size + 1
        self._steps_to_resume = _EDIT_TOKENS if count == self._most else self._steps_to_resume - 1
        if resuming and matched:
            count = self._most
        if count > 0:
            self._distance = distance
        return [tokens[i % distance - distance] for i in range(count)]

    def _repeated(self, tokens: list[int], distance: int) -> int:
        """How many of the last tokens also stand `distance` earlier, as far as that matters."""
        limit = min(len(tokens) - distance, self._size + self._most - 1) if distance else 0
        return next((n for n in range(limit) if tokens[-1 - n] != tokens[-1 - n - distance]), limit)
