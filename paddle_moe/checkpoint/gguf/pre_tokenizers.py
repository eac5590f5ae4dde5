"""What each `tokenizer.ggml.pre` stands for. A GGUF file has only that name of how its byte-level
BPE splits a text into words."""

from typing import NamedTuple

from paddle_moe.text.patterns import (
    CONTRACTION,
    WORD_OPENING,
    kimi_pre_tokenizer_pattern,
    pre_tokenizer_pattern,
)


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    """Each splits the pieces that the earlier ones have made."""
    applies_nfc: bool = False
    ignores_merges: bool = False
    """Whether a word that is in the vocabulary is one token, whatever the merges would make."""
    adds_bos: bool = False
    """The default, for a file that does not say."""


_SPACES = r"\s+(?!\S)|\s+"
_LINES_AND_SPACES = rf"\s*[\r\n]+|{_SPACES}"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"
_DIGIT = r"\p{N}"
_LLAMA3, _QWEN2 = pre_tokenizer_pattern(max_digits=3), pre_tokenizer_pattern(max_digits=1)

# Qwen3.5 counts combining marks as letters.
_QWEN35 = (
    rf"{CONTRACTION}|{WORD_OPENING}[\p{{L}}\p{{M}}]+|{_DIGIT}"
    rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_LINES_AND_SPACES}"
)


def _split_at_capitals(word_ending: str, number: str) -> str:
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    cases = f"{upper}*{lower}+", f"{upper}+{lower}*"
    words = (WORD_OPENING + letters + word_ending for letters in cases)
    return "|".join([*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _LINES_AND_SPACES])


_TEKKEN = _split_at_capitals("", _DIGIT)
_GPT4O = _split_at_capitals(f"{CONTRACTION}?", r"\p{N}{1,3}")

_DEEPSEEK_CJK = "[\u0800-\u9fa5\uac00-\ud7ff]+"
# DeepSeek lists the letters that have a case, and its list leaves out these.
_UNLISTED_LETTERS = (
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\ua7ff\uab30-\uab68"
    "\U00010570-\U000105bc\U00010d40-\U00010d8f\U00016e40-\U0001dfff"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_UNLISTED_LETTERS}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _DEEPSEEK_CJK,
    _DIGIT,
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _LINES_AND_SPACES,
)

_NAMES_BY_KIND = {
    PreTokenizer((_GPT2,)): ("gpt-2", "granite-docling"),
    PreTokenizer((_GPT2,), applies_nfc=True): ("olmo", "mpt"),
    PreTokenizer((_DIGIT, _GPT2)): ("smollm", "starcoder", "refact"),
    PreTokenizer((_LLAMA3,)): ("dbrx",),
    PreTokenizer((_LLAMA3,), ignores_merges=True): ("smaug-bpe", "glm4", "glm5"),
    PreTokenizer((_LLAMA3,), ignores_merges=True, adds_bos=True): ("llama-bpe", "llama3"),
    PreTokenizer((_QWEN2,), applies_nfc=True): ("qwen2", "deepseek-r1-qwen"),
    PreTokenizer((_QWEN35,), applies_nfc=True): ("qwen35",),
    PreTokenizer((_GPT4O,), ignores_merges=True): ("gpt-4o",),
    PreTokenizer((_GPT4O,), applies_nfc=True): ("minimax-m2",),
    PreTokenizer((_TEKKEN,), ignores_merges=True, adds_bos=True): ("tekken", "pixtral"),
    PreTokenizer(_DEEPSEEK_LLM): ("deepseek-llm",),
    PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)): (
        "deepseek-coder",
    ),
    PreTokenizer(_DEEPSEEK_V3): ("deepseek-v3",),
    PreTokenizer((kimi_pre_tokenizer_pattern(),), ignores_merges=True): ("kimi-k2",),
}
PRE_TOKENIZERS = {name: kind for kind, names in _NAMES_BY_KIND.items() for name in names}
