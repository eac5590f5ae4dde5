"""The backends for the SentencePiece models of Llama 2, Mistral, Mixtral and ERNIE 4.5."""

import sentencepiece

from paddle_moe.config import ModelFile, read_bytes
from paddle_moe.text.config import LLAMA_TOKENS, TokenizerConfig
from paddle_moe.text.files import damaged
from paddle_moe.text.splitting_backend import SplittingBackend

# SentencePiece prefixes any text with a space. This character absorbs it, and merges with nothing.
_DUMMY_PREFIX = "\0"


class _SentencePieceBackend(SplittingBackend):
    def __init__(self, config: TokenizerConfig, path: ModelFile) -> None:
        self._model = sentencepiece.SentencePieceProcessor()
        serialized = read_bytes(path)
        try:
            self._model.LoadFromSerializedProto(serialized)
            pieces = self._model.id_to_piece(list(range(self._model.get_piece_size())))
        except (RuntimeError, ValueError) as error:
            raise damaged(path, f"not a SentencePiece model ({error})") from None
        super().__init__(config, pieces)

    def _encode_plain(self, text: str, *, is_start: bool) -> list[int]:
        return self._model.encode(text)

    def _decode_plain(self, token_ids: list[int]) -> str:
        return self._model.decode(token_ids)


class ErnieBackend(_SentencePieceBackend):
    matches_all_added_tokens = True
    default_tokens = {f"{kind}_token": f"<{kind}>" for kind in ("sep", "pad", "cls")}  # noqa: RUF012
    default_tokens |= LLAMA_TOKENS | {"mask_token": "<mask:0>"}


class LlamaBackend(_SentencePieceBackend):
    default_tokens = LLAMA_TOKENS
    # Restores the space that SentencePiece drops from the start of each run of ordinary tokens.
    added_token_separator = " "

    def __init__(self, config: TokenizerConfig, path: ModelFile) -> None:
        super().__init__(config, path)
        ids = {"bos_token": self._model.bos_id(), "eos_token": self._model.eos_id()}
        self._fixed_ids = ids if config.uses_sentencepiece_bos_eos else {}
        self.affixes = config.llama_affixes(*map(self.named_token_id, ids))
        self._legacy = config.values.flag("legacy", True)
        self._add_prefix_space = self._legacy or config.values.flag("add_prefix_space", True)

    def named_token_id(self, name: str) -> int | None:
        fixed = self._fixed_ids.get(name, -1)
        return fixed if fixed >= 0 else super().named_token_id(name)

    def _encode_plain(self, text: str, *, is_start: bool) -> list[int]:
        if self._add_prefix_space if is_start else self._legacy:
            return self._model.encode(text)
        return self._model.encode(_DUMMY_PREFIX + text)[len(self._model.encode(_DUMMY_PREFIX)) :]
