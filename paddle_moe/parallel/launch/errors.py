"""How the failure of a rank is detected and reported."""

import os

_DEFAULT_TIMEOUT = "60"


class RankError(RuntimeError):
    """A rank raised, died or fell silent, and with that all of them have ended."""


def timeout_seconds() -> float:
    """How long a rank may go without a heartbeat."""
    text = os.environ.get("PADDLE_MOE_RANK_TIMEOUT") or _DEFAULT_TIMEOUT
    if not text.isdecimal() or int(text) < 2:
        raise ValueError(f"PADDLE_MOE_RANK_TIMEOUT must be 2 or more seconds, got {text!r}")
    return int(text)


def describe_error(error: BaseException) -> str:
    """With its type, as some errors, such as MemoryError, have no message."""
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def rank_error(summary: str, trace: str) -> RankError:
    error = RankError(summary)
    error.__cause__ = RuntimeError(f"on that rank:\n{trace}") if trace else None
    return error
