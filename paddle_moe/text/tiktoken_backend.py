"""The backends for tiktoken files, in which each line has a base64 piece and its rank."""

import base64
import re

import tiktoken

from paddle_moe.config import ModelFile
from paddle_moe.text.config import TokenizerConfig, TokenSpec
from paddle_moe.text.files import damaged, read_lines
from paddle_moe.text.patterns import kimi_pre_tokenizer_pattern, pre_tokenizer_pattern
from paddle_moe.text.splitting_backend import SplittingBackend

_BOS, _EOS = "<|begin_of_text|>", "<|end_of_text|>"
_SPECIAL_COUNT = 256
_SPECIAL_BY_OFFSET = {
    0: _BOS,
    1: _EOS,
    6: "<|start_header_id|>",
    7: "<|end_header_id|>",
    9: "<|eot_id|>",
}
# tiktoken's pattern matcher overflows its stack on a million spaces, so longer runs are cut.
_WHITESPACE_PER_CUT = 500_000
_LONG_WHITESPACE = re.compile(rf"(?<!\s)\s{{{_WHITESPACE_PER_CUT},}}")


def _read_pieces(path: ModelFile) -> list[bytes]:
    by_rank = {}
    for number, fields in read_lines(path):
        try:
            piece, rank = fields
            by_rank[int(rank)] = base64.b64decode(piece, validate=True)
        except ValueError:
            raise damaged(path, f"line {number} is not a piece in base64 and a rank") from None
    # tiktoken panics on either of these faults.
    distinct = set(by_rank.values())
    if by_rank.keys() != set(range(len(distinct))):
        raise damaged(path, "the ranks must be consecutive from 0, and the pieces distinct")
    if not distinct.issuperset(bytes([byte]) for byte in range(256)):
        raise damaged(path, "some single bytes have no rank")
    return [by_rank[rank] for rank in range(len(by_rank))]


class _TiktokenBackend(SplittingBackend):
    pattern: str
    matches_all_added_tokens = True

    def __init__(self, config: TokenizerConfig, path: ModelFile) -> None:
        pieces = _read_pieces(path)
        ranks = {piece: rank for rank, piece in enumerate(pieces)}
        self._encoding = tiktoken.Encoding(
            str(path), pat_str=self.pattern, mergeable_ranks=ranks, special_tokens={}
        )
        super().__init__(config, pieces)

    def _encode_plain(self, text: str, *, is_start: bool) -> list[int]:
        cuts = [
            cut
            for run in _LONG_WHITESPACE.finditer(text)
            for cut in range(run.start() + _WHITESPACE_PER_CUT, run.end(), _WHITESPACE_PER_CUT)
        ]
        ids = []
        for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True):
            ids += self._encoding.encode_ordinary(text[start:end])
        return ids

    def _decode_plain(self, token_ids: list[int]) -> str:
        return self._encoding.decode(token_ids)


class Llama3Backend(_TiktokenBackend):
    pattern = pre_tokenizer_pattern(max_digits=3)
    default_tokens = {"bos_token": _BOS, "eos_token": _EOS, "pad_token": _EOS}  # noqa: RUF012

    def __init__(self, config: TokenizerConfig, path: ModelFile) -> None:
        super().__init__(config, path)
        self.applies_nfc = config.llama3_applies_nfc
        self._special_ids = set(self._added_texts)
        self.affixes = config.llama_affixes(self.vocab_size, self.vocab_size + 1)

    def _added_tokens(self, config: TokenizerConfig) -> dict[int, TokenSpec]:
        reserved = (f"<|reserved_special_token_{index}|>" for index in range(_SPECIAL_COUNT))
        built_in = {
            self.vocab_size + offset: TokenSpec(_SPECIAL_BY_OFFSET.get(offset) or next(reserved))
            for offset in range(_SPECIAL_COUNT)
        }
        return built_in | (config.added_tokens() if config.llama3_reads_added_tokens else {})


class KimiBackend(_TiktokenBackend):
    """The tokenizer of Kimi-K2 and Moonlight."""

    pattern = kimi_pre_tokenizer_pattern()
    default_tokens = {"bos_token": "[BOS]", "eos_token": "[EOS]"}  # noqa: RUF012

    def _added_tokens(self, config: TokenizerConfig) -> dict[int, TokenSpec]:
        ids = range(self.vocab_size, self.vocab_size + _SPECIAL_COUNT)
        reserved = {i: TokenSpec(f"<|reserved_token_{i}|>", {"special": True}) for i in ids}
        return reserved | config.added_tokens()
