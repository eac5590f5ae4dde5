"""Keeps steps short while streams wait for them, on a fast machine and on a slow one."""

from paddle_moe.engine.scheduler import LEAST_PROMPT_TOKENS
from paddle_moe.engine.sequence import Chunk

# Steps vary, and grow longer with the context, so the aim is below the limit.
_SHARE_OF_LIMIT = 0.7


class Pacer:
    def __init__(self, limit_seconds: float) -> None:
        self._seconds = _SHARE_OF_LIMIT * limit_seconds
        self.step_tokens = LEAST_PROMPT_TOKENS
        """What a step can compute in that time, going by the latest that had a prompt in it."""

    def record(self, chunks: list[Chunk], seconds: float) -> None:
        tokens = sum(chunk.end - chunk.start for chunk in chunks)
        if tokens == len(chunks):
            return
        fitting = int(tokens * self._seconds / seconds)
        # A small step spends most of its time reading the weights, so it understates the rate.
        self.step_tokens = fitting if seconds > self._seconds else max(fitting, self.step_tokens)
