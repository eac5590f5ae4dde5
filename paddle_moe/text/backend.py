"""The interface of a tokenizer backend, which reads one format of vocabulary."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from paddle_moe.text.config import Affixes, TokenSpec

# An entry of the vocabulary. A tiktoken vocabulary's entries are bytes.
Piece = str | bytes


class AddedToken(NamedTuple):
    id: int
    special: bool


class TokenizerBackend(ABC):
    named_tokens: dict[str, TokenSpec]
    vocab_size: int
    """The size of the vocabulary without the added tokens."""
    affixes: Affixes = [], []

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Encodes a text without adding BOS or EOS."""

    @abstractmethod
    def encode_parts(self, parts: Sequence[str], control_ids: Mapping[str, int]) -> list[int]:
        """Encodes parts that alternate between a text and a control token. A control token inside
        one of the texts is encoded as ordinary characters."""

    @abstractmethod
    def added_tokens(self) -> dict[str, AddedToken]: ...

    @abstractmethod
    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        """Skips ids that are not in the vocabulary."""

    @abstractmethod
    def token_to_id(self, piece: Piece) -> int | None: ...

    @abstractmethod
    def id_to_token(self, token_id: int) -> Piece | None: ...

    @abstractmethod
    def get_vocab(self) -> dict[Piece, int]: ...

    def named_token_id(self, name: str) -> int | None:
        token = self.named_tokens.get(name)
        return self.token_to_id(token.text) if token else None

    def encode_by_character(self, text: str) -> list[int]:
        """Keeps a control token as text even if it is also a piece of the base vocabulary."""
        ids = ((character, self.token_to_id(character)) for character in text)
        return [each for char, i in ids for each in (self.encode(char) if i is None else [i])]
