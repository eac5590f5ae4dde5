"""Added and special tokens, for the formats whose files hold only a vocabulary."""

import itertools
import re
import unicodedata
from abc import abstractmethod
from collections.abc import Mapping, Sequence

from paddle_moe.text.backend import AddedToken, Codec, Piece
from paddle_moe.text.config import Settings, Token
from paddle_moe.text.patterns import any_of


class SplittingCodec(Codec):
    """Splits a text at such tokens, and leaves what lies between them to a subclass."""

    composes_characters = True
    splits_plainly = False
    """Whether a text is split at every added token, with no whitespace swallowed."""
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
        self._splitter = re.compile(f"({any_of(self._strips)})")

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
        if self.splits_plainly:
            return dict.fromkeys(self._added_texts.values(), (False, False))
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
        return self._encode_split(self._splitter.split(self._normalized(text)), {})

    def encode_parts(self, parts: Sequence[str], control_ids: Mapping[str, int]) -> list[int]:
        at_other_tokens = re.compile(f"({any_of(self._strips.keys() - control_ids)})")
        split: list[str] = []
        for at, part in enumerate(parts):
            split += [part] if at % 2 else at_other_tokens.split(self._normalized(part))
        spelled = {i: text for text, i in control_ids.items() if i != self.role_id("unk_token")}
        return self._encode_split(split, spelled)

    def _normalized(self, text: str) -> str:
        return unicodedata.normalize("NFC", text) if self.composes_characters else text

    def _encode_split(self, parts: Sequence[str], spelled: Mapping[int, str]) -> list[int]:
        """The parts alternate between plain text and an added token."""
        ids: list[int] = []
        for at in range(0, len(parts), 2):
            plain, has_next = parts[at], at + 1 < len(parts)
            if at and self._strips[parts[at - 1]][1]:
                plain = plain.lstrip()
            if has_next and self._strips[parts[at + 1]][0]:
                plain = plain.rstrip()
            tokens = self._encode_plain(plain, is_start=at == 0) if plain else []
            if spelled:
                for token in tokens:
                    ids += self.spell(spelled[token]) if token in spelled else (token,)
            else:
                ids += tokens
            if has_next:
                ids.append(self._ids[parts[at + 1]])
        return ids

    def added_tokens(self) -> dict[str, AddedToken]:
        return {
            text: AddedToken(i, i in self._special_ids) for i, text in self._added_texts.items()
        }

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
