"""How Llama 3 and Qwen2 cut a text into the words that their merges stay inside."""


def word_pattern(*, max_digits: int) -> str:
    return "|".join(
        [
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
            r"[^\r\n\p{L}\p{N}]?\p{L}+",
            rf"\p{{N}}{{1,{max_digits}}}",
            r" ?[^\s\p{L}\p{N}]+[\r\n]*",
            r"\s*[\r\n]+",
            r"\s+(?!\S)",
            r"\s+",
        ]
    )
