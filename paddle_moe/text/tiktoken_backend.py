"""The tiktoken files of Llama 3 and Kimi: on each line a piece in base64, and its rank."""

import base64
import re
from collections.abc import Mapping
from pathlib import Path

import tiktoken

from paddle_moe.text.config import Settings, Token
from paddle_moe.text.files import damaged, read_lines
from paddle_moe.text.patterns import kimi_word_pattern, word_pattern
from paddle_moe.text.splitting_backend import SplittingCodec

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


def _read_pieces(path: Path) -> list[bytes]:
    by_rank = {}
    for number, words in read_lines(path):
        try:
            piece, rank = words
            by_rank[int(rank)] = base64.b64decode(piece, validate=True)
        except ValueError:
            raise damaged(path, f"line {number} is not a piece in base64 and a rank") from None
    # tiktoken panics on either of these faults.
    distinct = set(by_rank.values())
    if by_rank.keys() != set(range(len(distinct))):
        raise damaged(path, "the ranks must count distinct pieces from 0")
    if not distinct.issuperset(bytes([byte]) for byte in range(256)):
        raise damaged(path, "some single bytes have no rank")
    return [by_rank[rank] for rank in range(len(by_rank))]


class _TiktokenCodec(SplittingCodec):
    composes_characters = False
    splits_plainly = True

    def __init__(
        self, settings: Settings, path: Path, pattern: str, default_tokens: Mapping[str, str]
    ) -> None:
        pieces = _read_pieces(path)
        ranks = {piece: rank for rank, piece in enumerate(pieces)}
        self._encoding = tiktoken.Encoding(
            path.name, pat_str=pattern, mergeable_ranks=ranks, special_tokens={}
        )
        super().__init__(settings, pieces, settings.named_tokens(default_tokens))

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


class Llama3Codec(_TiktokenCodec):
    def __init__(self, settings: Settings, path: Path) -> None:
        tokens = {"bos_token": _BOS, "eos_token": _EOS, "pad_token": _EOS}
        super().__init__(settings, path, word_pattern(max_digits=3), tokens)
        self.composes_characters = settings.follows_paddlenlp
        self.frame = settings.llama_frame(self.base_size, self.base_size + 1)

    def _added_tokens(self, settings: Settings) -> dict[int, Token]:
        reserved = (f"<|reserved_special_token_{index}|>" for index in range(_SPECIAL_COUNT))
        built_in = {
            self.base_size + offset: Token(_SPECIAL_BY_OFFSET.get(offset) or next(reserved))
            for offset in range(_SPECIAL_COUNT)
        }
        return built_in if settings.follows_paddlenlp else built_in | settings.added_tokens()

    def _find_special_ids(
        self, settings: Settings, added: Mapping[int, Token], special: Mapping[str, Token]
    ) -> set[int]:
        return set(self._added_texts)


class KimiCodec(_TiktokenCodec):
    """Of Kimi-K2 and Moonlight."""

    def __init__(self, settings: Settings, path: Path) -> None:
        tokens = {"bos_token": "[BOS]", "eos_token": "[EOS]"}
        super().__init__(settings, path, kimi_word_pattern(), tokens)
        self.frame = [], []

    def _added_tokens(self, settings: Settings) -> dict[int, Token]:
        ids = range(self.base_size, self.base_size + _SPECIAL_COUNT)
        reserved = {i: Token(f"<|reserved_token_{i}|>", {"special": True}) for i in ids}
        return reserved | settings.added_tokens()
