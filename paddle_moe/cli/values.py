"""Parsers for the values of command-line flags."""

import argparse
from collections.abc import Sequence
from typing import Any

_TRUE, FALSE = ("true", "t", "yes", "y", "1"), ("false", "f", "no", "n", "0")


def boolean(text: str) -> bool:
    if text.lower() not in _TRUE + FALSE:
        raise ValueError(text)
    return text.lower() in _TRUE


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def one_of(choices: Sequence[str], text: str) -> str | None:
    """Scripts pass an empty string, or none, for a setting that is off."""
    if text.lower() in ("", "none"):
        return None
    if text not in choices:
        supported = ", ".join(choices)
        raise argparse.ArgumentTypeError(f"{text!r} is not supported (supported: {supported})")
    return text


def add_boolean(parser: Any, name: str, help: str, default: bool = False) -> None:
    """Adds a flag that can be given bare or with a value, as in PaddleNLP."""
    parser.add_argument(
        f"--{name}", type=boolean, nargs="?", const=True, default=default, metavar="BOOL", help=help
    )
