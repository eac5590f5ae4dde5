"""Added and special tokens, for the formats whose files hold only a vocabulary."""

import itertools
import re
import unicodedata
from abc import abstractmethod
from collections.abc import Mapping, Sequence

from paddle_moe.text.codec import Codec, Piece
from paddle_moe.text.settings import Settings, Token


class SplittingCodec(Codec):
    """Splits a text at such tokens, and leaves what lies between them to a subclass."""

    composes_characters = True
    added_token_separator = ""

    def __init__(
        self,
        settings: Settings,
        pieces: Sequence[Piece],
        named_tokens: dict[str, Token],
    ) -> None:
        self.named_tokens = named_tokens
        self.base_size = len(pieces)
        self._pieces = dict(enumerate(pieces))
        self._ids: dict[Piece, int] = {piece: index for index, piece in enumerate(pieces)}

        added, special = self._added_tokens(settings), settings.special_tokens(named_tokens)
        self._added_texts = {token_id: token.text for token_id, token in added.items()}
        self._pieces |= self._added_texts
        self._ids |= {token.text: token_id for token_id, token in added.items()}
        new_texts = [text for text in special if text not in self._ids]
        for token_id, text in enumerate(new_texts, start=max(self._pieces) + 1):
            self._pieces[token_id], self._ids[text] = text, token_id
        self._added_texts |= {self._ids[text]: text for text in special}

        self._special_ids = self._find_special_ids(settings, added, special)
        self._strips = self._find_splitters(settings, added, special)
        longest_first = sorted(self._strips, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def _added_tokens(self, settings: Settings) -> dict[int, Token]:
        return settings.added_tokens()

    def _find_special_ids(
        self, settings: Settings, added: Mapping[int, Token], special: Mapping[str, Token]
    ) -> set[int]:
        ids = {self._ids[text] for text in special}
        if not settings.follows_paddlenlp:
            ids |= {token_id for token_id, token in added.items() if token.has("special")}
        return ids

    def _find_splitters(
        self, settings: Settings, added: Mapping[int, Token], special: Mapping[str, Token]
    ) -> dict[str, tuple[bool, bool]]:
        """The tokens to split at, and whether each swallows whitespace on its left and right."""
        if settings.config.flag("split_special_tokens"):
            return {}
        by_text = {token.text: token for token in added.values()}
        if not settings.follows_paddlenlp:
            tokens = {**special, **by_text}
        elif settings.lists_added_tokens:
            # PaddleNLP knows the listed tokens by id, but finds only the special ones in a text.
            tokens = {**special}
        else:
            tokens = {**by_text, **special}
        return {
            text: (True, True)
            if settings.follows_paddlenlp and token.flags is None
            else (token.has("lstrip"), token.has("rstrip"))
            for text, token in tokens.items()
        }

    @abstractmethod
    def _encode_plain(self, text: str, *, is_start: bool) -> list[int]: ...

    @abstractmethod
    def _decode_plain(self, token_ids: list[int]) -> str: ...

    def encode(self, text: str) -> list[int]:
        if self.composes_characters:
            text = unicodedata.normalize("NFC", text)
        parts = self._splitter.split(text)
        ids = []
        for at in range(0, len(parts), 2):
            plain, has_next = parts[at], at + 1 < len(parts)
            if at and self._strips[parts[at - 1]][1]:
                plain = plain.lstrip()
            if has_next and self._strips[parts[at + 1]][0]:
                plain = plain.rstrip()
            if plain:
                ids += self._encode_plain(plain, is_start=at == 0)
            if has_next:
                ids.append(self._ids[parts[at + 1]])
        return ids

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        skipped = self._special_ids if skip_special_tokens else ()
        kept = (token for token in token_ids if token in self._pieces and token not in skipped)
        texts: list[str] = []
        for is_added, run in itertools.groupby(kept, self._added_texts.__contains__):
            if is_added:
                texts += (self._added_texts[token] for token in run)
            else:
                texts.append(self._decode_plain(list(run)))
        return self.added_token_separator.join(texts)

    def piece_id(self, piece: Piece) -> int | None:
        return self._ids.get(piece)

    def piece(self, token_id: int) -> Piece | None:
        return self._pieces.get(token_id)

    def vocabulary(self) -> dict[Piece, int]:
        return dict(self._ids)
