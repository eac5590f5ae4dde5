"""The error that a failed rank causes, and the timeout after which a silent rank has failed."""

import os


class RankError(RuntimeError):
    """A rank raised an exception, died or stopped its heartbeat, so all ranks have ended."""


def timeout_seconds() -> float:
    """Returns how long a rank may go without a heartbeat."""
    text = os.environ.get("PADDLE_MOE_RANK_TIMEOUT") or "60"
    if not text.isdecimal() or int(text) < 2:
        raise ValueError(f"PADDLE_MOE_RANK_TIMEOUT must be 2 or more seconds, got {text!r}")
    return int(text)


def describe_error(error: BaseException) -> str:
    """Returns the error's type and message. Some errors, such as MemoryError, have no message."""
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def rank_error(summary: str, trace: str) -> RankError:
    error = RankError(summary)
    error.__cause__ = RuntimeError(f"on that rank:\n{trace}") if trace else None
    return error
