"""The SentencePiece models of Llama 2, Mistral and Mixtral, and of ERNIE 4.5."""

from collections.abc import Mapping
from pathlib import Path

import sentencepiece

from paddle_moe.text.backend import LLAMA_TOKENS
from paddle_moe.text.config import Settings
from paddle_moe.text.files import damaged, read_bytes
from paddle_moe.text.splitting_backend import SplittingCodec

# The model puts a space before any text. This character takes that space, and merges with nothing.
_SPACE_TAKER = "\0"
_ERNIE_TOKENS = LLAMA_TOKENS | {
    "sep_token": "<sep>",
    "pad_token": "<pad>",
    "cls_token": "<cls>",
    "mask_token": "<mask:0>",
}


class _SentencePieceCodec(SplittingCodec):
    composes_characters = False

    def __init__(self, settings: Settings, path: Path, default_tokens: Mapping[str, str]) -> None:
        self._model = sentencepiece.SentencePieceProcessor()
        serialized = read_bytes(path)
        try:
            self._model.LoadFromSerializedProto(serialized)
            pieces = self._model.id_to_piece(list(range(self._model.get_piece_size())))
        except (RuntimeError, ValueError) as error:
            raise damaged(path, f"not a SentencePiece model ({error})") from None
        super().__init__(settings, pieces, settings.named_tokens(default_tokens))

    def _encode_plain(self, text: str, *, is_start: bool) -> list[int]:
        return self._model.encode(text)

    def _decode_plain(self, token_ids: list[int]) -> str:
        return self._model.decode(token_ids)


class ErnieCodec(_SentencePieceCodec):
    splits_plainly = True

    def __init__(self, settings: Settings, path: Path) -> None:
        super().__init__(settings, path, _ERNIE_TOKENS)
        self.frame = [], []


class LlamaCodec(_SentencePieceCodec):
    # Stands for the space that the model drops from the start of each run of pieces.
    added_token_separator = " "

    def __init__(self, settings: Settings, path: Path) -> None:
        super().__init__(settings, path, LLAMA_TOKENS)
        config, follows_paddlenlp = settings.config, settings.follows_paddlenlp
        # PaddleNLP asks the model for these two, whichever tokens the config names.
        own_ids = {"bos_token": self._model.bos_id(), "eos_token": self._model.eos_id()}
        self._fixed_ids = {role: i for role, i in own_ids.items() if follows_paddlenlp and i >= 0}
        self.frame = settings.llama_frame(self.role_id("bos_token"), self.role_id("eos_token"))
        self._spaces_after_tokens = follows_paddlenlp or config.flag("legacy", True)
        self._spaces_start = self._spaces_after_tokens or config.flag("add_prefix_space", True)

    def role_id(self, role: str) -> int | None:
        return self._fixed_ids.get(role, super().role_id(role))

    def _encode_plain(self, text: str, *, is_start: bool) -> list[int]:
        if self._spaces_start if is_start else self._spaces_after_tokens:
            return self._model.encode(text)
        return self._model.encode(_SPACE_TAKER + text)[len(self._model.encode(_SPACE_TAKER)) :]
