"""Parses a body without stalling other requests: `json.loads` holds the GIL from start to end."""

import json
from typing import Any

import numpy as np

_MOST_VALUES = 1 << 18
_MOST_LEVELS = 64
_MOST_DIGITS = 100


def _check_size(data: bytes, count_numbers: bool) -> None:
    """With NumPy, which lets other threads run."""
    text = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    quotes = text == ord('"')
    syntax = text[~np.logical_xor.accumulate(quotes)]
    opens, closes = ((syntax == a) | (syntax == b) for a, b in (b"[{", b"]}"))
    values = np.count_nonzero(quotes) // 2 + np.count_nonzero(opens)
    if count_numbers:
        values = max(values, np.count_nonzero(syntax == ord(",")))
    if values > _MOST_VALUES:
        raise ValueError(f"it has more than {_MOST_VALUES} values")
    # Valid JSON within that limit has no more brackets than these.
    brackets = opens[opens | closes][: 2 * _MOST_VALUES]
    if np.cumsum(np.where(brackets, 1, -1)).max(initial=0) > _MOST_LEVELS:
        raise ValueError(f"it is nested more than {_MOST_LEVELS} deep")


def _integer(digits: str) -> int:
    if len(digits) > _MOST_DIGITS:
        raise ValueError(f"it has a number of more than {_MOST_DIGITS} digits")
    return int(digits)


def loads(data: bytes, *, count_numbers: bool) -> Any:
    """Raises ValueError. Token ids may be many, so numbers need not count toward the limit."""
    _check_size(data, count_numbers)
    # Each call of a Python function gives the GIL a chance to change hands.
    return json.loads(
        data.decode("utf-8-sig"),
        parse_int=_integer,
        parse_float=lambda text: float(text),
        parse_constant=lambda text: float(text),
    )
