"""What every format of tokenizer provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from paddle_moe.text.config import Token

# The pieces of a tiktoken vocabulary are bytes, here as in PaddleNLP.
Piece = str | bytes

LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


class AddedToken(NamedTuple):
    id: int
    special: bool
    """Whether decoding may skip it."""


class Codec(ABC):
    named_tokens: dict[str, Token]
    base_size: int
    """The vocabulary's size without added tokens."""
    frame: tuple[list[int], list[int]]
    """The special ids that go before and after a text."""

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Without the frame."""

    @abstractmethod
    def encode_parts(self, parts: Sequence[str], control_ids: Mapping[str, int]) -> list[int]:
        """The parts alternate between a text and a control token. In the texts, control tokens
        are spelled out as any other characters would be."""

    @abstractmethod
    def added_tokens(self) -> dict[str, AddedToken]: ...

    @abstractmethod
    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        """An id that the vocabulary lacks gives nothing."""

    @abstractmethod
    def piece_id(self, piece: Piece) -> int | None: ...

    @abstractmethod
    def piece(self, token_id: int) -> Piece | None: ...

    @abstractmethod
    def vocabulary(self) -> dict[Piece, int]: ...

    def role_id(self, role: str) -> int | None:
        token = self.named_tokens.get(role)
        return self.piece_id(token.text) if token else None

    def spell(self, text: str) -> list[int]:
        """A character at a time, for a control token that is also a piece of the vocabulary."""
        ids = ((character, self.piece_id(character)) for character in text)
        return [each for char, i in ids for each in (self.encode(char) if i is None else [i])]
