"""What every format of tokenizer provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from paddle_moe.text.settings import Token

# The pieces of a tiktoken vocabulary are bytes, here as in PaddleNLP.
Piece = str | bytes

LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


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
