"""Parses a body without stalling other requests: `json.loads` holds the GIL from start to end."""

import json
from typing import Any

import numpy as np

_MAX_VALUES = 1 << 18
_MAX_DEPTH = 64
_MAX_DIGITS = 100


def _check_size(data: bytes, count_numbers: bool) -> None:
    """Counts values and nesting with NumPy, which releases the GIL."""
    text = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    quotes = text == ord('"')
    syntax = text[~np.logical_xor.accumulate(quotes)]
    opens, closes = ((syntax == a) | (syntax == b) for a, b in (b"[{", b"]}"))
    values = np.count_nonzero(quotes) // 2 + np.count_nonzero(opens)
    if count_numbers:
        values = max(values, np.count_nonzero(syntax == ord(",")))
    if values > _MAX_VALUES:
        raise ValueError(f"it has more than {_MAX_VALUES} values")
    # Valid JSON within that limit has at most this many brackets.
    brackets = opens[opens | closes][: 2 * _MAX_VALUES]
    if np.cumsum(np.where(brackets, 1, -1)).max(initial=0) > _MAX_DEPTH:
        raise ValueError(f"it is nested more than {_MAX_DEPTH} deep")


def _integer(digits: str) -> int:
    if len(digits) > _MAX_DIGITS:
        raise ValueError(f"it has a number of more than {_MAX_DIGITS} digits")
    return int(digits)


def loads(data: bytes, *, count_numbers: bool) -> Any:
    """Raises ValueError. Without `count_numbers`, a body may hold any number of token ids."""
    _check_size(data, count_numbers)
    # Each call of a Python function gives the GIL a chance to change hands.
    return json.loads(
        data.decode("utf-8-sig"),
        parse_int=_integer,
        parse_float=lambda text: float(text),
        parse_constant=lambda text: float(text),
    )
