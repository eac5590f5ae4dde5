"""tokenizer.json, which describes a whole tokenizer."""

from collections.abc import Sequence
from pathlib import Path

import tokenizers

from paddle_moe.text.codec import LLAMA_TOKENS, Codec, Piece
from paddle_moe.text.files import damaged, read_text
from paddle_moe.text.settings import Settings, Token

# In PaddleNLP these take BOS and EOS from the config, whatever tokenizer.json says.
_LLAMA_CLASSES = ("LlamaTokenizer", "LlamaTokenizerFast", "DeepseekTokenizerFast")
_ID_LIMIT = 1 << 32


def _added_token(token: Token) -> tokenizers.AddedToken | str:
    return token.text if token.flags is None else tokenizers.AddedToken(token.text, **token.flags)


class JsonCodec(Codec):
    def __init__(self, settings: Settings, path: Path) -> None:
        description = read_text(path)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(description)
        except Exception as error:  # the library raises nothing narrower
            raise damaged(path, error) from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.base_size = self._tokenizer.get_vocab_size(with_added_tokens=False)
        is_llama = settings.follows_paddlenlp and settings.tokenizer_class in _LLAMA_CLASSES
        self.named_tokens = settings.named_tokens(LLAMA_TOKENS if is_llama else {})
        if settings.follows_paddlenlp:
            self._add_configured_tokens(settings)
        self.frame = (
            settings.llama_frame(self.role_id("bos_token"), self.role_id("eos_token"))
            if is_llama
            else self._described_frame()
        )

    def _add_configured_tokens(self, settings: Settings) -> None:
        added = sorted(settings.added_tokens().items())
        self._tokenizer.add_tokens([_added_token(token) for _, token in added])
        special = settings.special_tokens(self.named_tokens).values()
        self._tokenizer.add_special_tokens([_added_token(token) for token in special])
        self._tokenizer.encode_special_tokens = settings.config.flag("split_special_tokens")

    def _described_frame(self) -> tuple[list[int], list[int]]:
        # No text is sure to give a token in the real vocabulary.
        one_token = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).encode("a")
        framed = self._tokenizer.post_process(one_token)
        text_at = framed.special_tokens_mask.index(0)
        return framed.ids[:text_at], framed.ids[text_at + 1 :]

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        ids = [token_id for token_id in token_ids if 0 <= token_id < _ID_LIMIT]
        return self._tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)

    def piece_id(self, piece: Piece) -> int | None:
        return self._tokenizer.token_to_id(piece) if isinstance(piece, str) else None

    def piece(self, token_id: int) -> Piece | None:
        return self._tokenizer.id_to_token(token_id) if 0 <= token_id < _ID_LIMIT else None

    def vocabulary(self) -> dict[Piece, int]:
        return dict(self._tokenizer.get_vocab().items())
