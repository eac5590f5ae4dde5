"""The handling of added and special tokens, for formats whose files hold only a vocabulary."""

import itertools
import re
import unicodedata
from abc import abstractmethod
from collections.abc import Mapping, Sequence

from paddle_moe.text.backend import AddedToken, Piece, TokenizerBackend
from paddle_moe.text.config import TokenizerConfig, TokenSpec
from paddle_moe.text.patterns import any_of


class SplittingBackend(TokenizerBackend):
    """Splits a text at added tokens, and leaves the plain text between them to a subclass."""

    default_tokens: Mapping[str, str]
    applies_nfc = False
    matches_all_added_tokens = False
    """Whether every added token is recognised and strips nothing, whatever the config says."""
    added_token_separator = ""

    def __init__(self, config: TokenizerConfig, pieces: Sequence[Piece]) -> None:
        self.named_tokens = config.named_tokens(self.default_tokens)
        self.vocab_size = len(pieces)
        self._pieces = dict(enumerate(pieces))
        self._ids: dict[Piece, int] = {piece: index for index, piece in enumerate(pieces)}

        added, special = self._added_tokens(config), config.special_tokens(self.named_tokens)
        self._added_texts = {token_id: token.text for token_id, token in added.items()}
        self._pieces |= self._added_texts
        self._ids |= {token.text: token_id for token_id, token in added.items()}
        new_texts = [text for text in special if text not in self._ids]
        for token_id, text in enumerate(new_texts, start=max(self._pieces) + 1):
            self._pieces[token_id], self._ids[text] = text, token_id
        self._added_texts |= {self._ids[text]: text for text in special}

        self._special_ids = {self._ids[text] for text in special}
        if config.honours_special_flag:
            self._special_ids |= {i for i, token in added.items() if token.has("special")}
        # The tokens that are recognised in a text, with their lstrip and rstrip flags.
        self._matched: dict[str, TokenSpec] = {}
        if self.matches_all_added_tokens:
            self._matched = {text: TokenSpec(text) for text in self._added_texts.values()}
        elif not config.values.flag("split_special_tokens"):
            by_text = {token.text: token for token in added.values()}
            self._matched = config.tokens_to_match(by_text, special)
        self._splitter = re.compile(f"({any_of(self._matched)})")

    def _added_tokens(self, config: TokenizerConfig) -> dict[int, TokenSpec]:
        return config.added_tokens()

    @abstractmethod
    def _encode_plain(self, text: str, *, is_start: bool) -> list[int]: ...

    @abstractmethod
    def _decode_plain(self, token_ids: list[int]) -> str: ...

    def encode(self, text: str) -> list[int]:
        return self._encode_split(self._splitter.split(self._normalized(text)), {})

    def encode_parts(self, parts: Sequence[str], control_ids: Mapping[str, int]) -> list[int]:
        at_other_tokens = re.compile(f"({any_of(self._matched.keys() - control_ids)})")
        split: list[str] = []
        for at, part in enumerate(parts):
            split += [part] if at % 2 else at_other_tokens.split(self._normalized(part))
        unk_id = self.named_token_id("unk_token")
        return self._encode_split(split, {i: t for t, i in control_ids.items() if i != unk_id})

    def _normalized(self, text: str) -> str:
        return unicodedata.normalize("NFC", text) if self.applies_nfc else text

    def _encode_split(self, parts: Sequence[str], banned: Mapping[int, str]) -> list[int]:
        """Encodes parts that alternate between plain text and an added token. Where plain text
        gives an id in `banned`, that token's characters are encoded one by one instead."""
        ids: list[int] = []
        for at in range(0, len(parts), 2):
            plain, has_next = parts[at], at + 1 < len(parts)
            if at and self._matched[parts[at - 1]].has("rstrip"):
                plain = plain.lstrip()
            if has_next and self._matched[parts[at + 1]].has("lstrip"):
                plain = plain.rstrip()
            tokens = self._encode_plain(plain, is_start=at == 0) if plain else []
            if banned:
                for token in tokens:
                    ids += self.encode_by_character(banned[token]) if token in banned else (token,)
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

    def token_to_id(self, piece: Piece) -> int | None:
        return self._ids.get(piece)

    def id_to_token(self, token_id: int) -> Piece | None:
        return self._pieces.get(token_id)

    def get_vocab(self) -> dict[Piece, int]:
        return dict(self._ids)
