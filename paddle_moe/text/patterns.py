"""Regular expressions that find added tokens in a text, and those of the pre-tokenizers."""

import itertools
import os
import re
from collections.abc import Iterable

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
WORD_OPENING = r"[^\r\n\p{L}\p{N}]?"
_NOT_WORDS = (r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+")


def any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of `texts`. It is a trie, so many texts are as fast as a few."""
    branches = []
    for _, group in itertools.groupby(sorted(filter(None, texts)), lambda text: text[0]):
        prefix = os.path.commonprefix(alike := list(group))  # noqa: RUF071
        rests = [text.removeprefix(prefix) for text in alike]
        tail = f"(?:{any_of(rests)}){'?' if '' in rests else ''}" if any(rests) else ""
        branches.append(re.escape(prefix) + tail)
    return "|".join(branches) or "(?!)"


def pre_tokenizer_pattern(*, max_digits: int) -> str:
    """The pattern that Llama 3 and Qwen2 share, but for the length of a run of digits."""
    return "|".join(
        [CONTRACTION, rf"{WORD_OPENING}\p{{L}}+", rf"\p{{N}}{{1,{max_digits}}}", *_NOT_WORDS]
    )


def kimi_pre_tokenizer_pattern() -> str:
    """A run of Chinese characters is a word of its own, and a capital letter starts a new word."""
    upper, lower = (
        rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
    )
    words = (
        f"{WORD_OPENING}{letters}{CONTRACTION}?"
        for letters in (f"{upper}*{lower}+", f"{upper}+{lower}*")
    )
    return "|".join([r"\p{Han}+", *words, r"\p{N}{1,3}", *_NOT_WORDS])
