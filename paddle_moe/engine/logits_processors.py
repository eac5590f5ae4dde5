"""Changes to one request's logits that depend on its tokens so far.

A processor only describes its change. The sampler applies the whole batch's changes together.
"""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Protocol

from paddle_moe.engine.requests import SamplingParams


@dataclass(slots=True)
class LogitChanges:
    repeated: frozenset[int] = frozenset()
    """The tokens that get the repetition penalty, which comes before the bias."""
    bias: dict[int, float] = field(default_factory=dict)

    def add_bias(self, token: int, bias: float) -> None:
        self.bias[token] = self.bias.get(token, 0.0) + bias


class LogitsProcessor(Protocol):
    def apply(self, changes: LogitChanges) -> None:
        """Adds its changes for the next token."""

    def advance(self, token: int) -> None:
        """Appends an output token or a draft token."""

    def rollback(self, token: int) -> None:
        """Undoes the latest `advance`, which was given this token."""


class _TokenCounter:
    def __init__(self, tokens: Collection[int] = ()) -> None:
        self._counts = Counter(tokens)

    def advance(self, token: int) -> None:
        self._counts[token] += 1

    def rollback(self, token: int) -> None:
        self._counts[token] -= 1
        if not self._counts[token]:
            del self._counts[token]


class RepetitionPenalty(_TokenCounter):
    def apply(self, changes: LogitChanges) -> None:
        changes.repeated = frozenset(self._counts)


class PresenceAndFrequencyPenalties(_TokenCounter):
    def __init__(self, presence: float, frequency: float) -> None:
        super().__init__()
        self._presence, self._frequency = presence, frequency

    def apply(self, changes: LogitChanges) -> None:
        for token, count in self._counts.items():
            changes.add_bias(token, -self._presence - count * self._frequency)


class BannedTokens:
    """Keeps some tokens out of the first `count` of an answer."""

    def __init__(self, token_ids: Collection[int], count: float = math.inf) -> None:
        self._token_ids, self._remaining = token_ids, count

    def apply(self, changes: LogitChanges) -> None:
        for token in self._token_ids if self._remaining > 0 else ():
            changes.add_bias(token, -math.inf)

    def advance(self, token: int) -> None:
        self._remaining -= 1

    def rollback(self, token: int) -> None:
        self._remaining += 1


def make_processors(
    params: SamplingParams,
    prompt: list[int],
    stop_token_ids: Collection[int],
    suppressed: Collection[int] = (),
) -> list[LogitsProcessor]:
    processors: list[LogitsProcessor] = []
    if params.repetition_penalty != 1:
        processors.append(RepetitionPenalty(prompt))
    if params.presence_penalty or params.frequency_penalty:
        penalties = params.presence_penalty, params.frequency_penalty
        processors.append(PresenceAndFrequencyPenalties(*penalties))
    if params.min_tokens:
        processors.append(BannedTokens(stop_token_ids, params.min_tokens))
    if suppressed:
        processors.append(BannedTokens(suppressed))
    return processors


def changes_per_row(
    processors: list[LogitsProcessor], drafts: tuple[int, ...]
) -> list[LogitChanges]:
    """The changes for the next position, then for the position after each draft token."""
    changes = [LogitChanges() for _ in range(1 + len(drafts))]
    for processor in processors:
        processor.apply(changes[0])
        for token, after in zip(drafts, changes[1:], strict=True):
            processor.advance(token)
            processor.apply(after)
        for token in reversed(drafts):
            processor.rollback(token)
    return changes
