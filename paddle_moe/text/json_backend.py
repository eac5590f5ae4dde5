"""The backend for tokenizer.json, which the `tokenizers` library runs."""

import secrets
from collections.abc import Mapping, Sequence

import tokenizers

from paddle_moe.config import ModelFile
from paddle_moe.text.backend import AddedToken, Piece, TokenizerBackend
from paddle_moe.text.config import Affixes, TokenizerConfig
from paddle_moe.text.files import damaged, read_text

_ID_LIMIT = 1 << 32


class JsonBackend(TokenizerBackend):
    def __init__(self, config: TokenizerConfig, path: ModelFile) -> None:
        serialized = read_text(path)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(serialized)
        except Exception as error:  # the library raises nothing narrower
            raise damaged(path, error) from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.vocab_size = self._tokenizer.get_vocab_size(with_added_tokens=False)
        self._tokenizer.encode_special_tokens = config.encode_special_tokens
        self.named_tokens = config.named_tokens(config.json_default_tokens)
        for batch in config.json_tokens_to_add(set(self.added_tokens())):
            tokens = [tokenizers.AddedToken(token.text, **(token.flags or {})) for token in batch]
            self._tokenizer.add_tokens(tokens)
        self.affixes = config.json_affixes(self._post_processor_affixes(), self.named_token_id)

    def _post_processor_affixes(self) -> Affixes:
        # No text is sure to give a token in the real vocabulary, so a stand-in provides one.
        one_token = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).encode("a")
        processed = self._tokenizer.post_process(one_token)
        text_at = processed.special_tokens_mask.index(0)
        return processed.ids[:text_at], processed.ids[text_at + 1 :]

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def encode_parts(self, parts: Sequence[str], control_ids: Mapping[str, int]) -> list[int]:
        # A second tokenizer with the same vocabulary knows the control tokens only by secret
        # aliases. The normaliser and the pre-tokenizer thus still see the text as a whole.
        aliased, secret = tokenizers.Tokenizer(self._tokenizer.model), secrets.token_hex(16)
        for stage in ("normalizer", "pre_tokenizer"):
            if step := getattr(self._tokenizer, stage):
                setattr(aliased, stage, step)
        aliases = {text: f"{secret}{token_id}." for text, token_id in control_ids.items()}
        tokens = self._tokenizer.get_added_tokens_decoder()
        for token_id, token in tokens.items():
            if alias := aliases.get(token.content):
                strips = {"lstrip": token.lstrip, "rstrip": token.rstrip}
                tokens[token_id] = tokenizers.AddedToken(alias, normalized=False, **strips)
        aliased.add_tokens(list(tokens.values()))
        real_ids = {
            token_id: self.encode_by_character(text)
            for text, token_id in control_ids.items()
            if token_id < self.vocab_size and token_id != self.named_token_id("unk_token")
        } | {aliased.token_to_id(token.content): [token_id] for token_id, token in tokens.items()}
        text = "".join(aliases[part] if at % 2 else part for at, part in enumerate(parts))
        ids = aliased.encode_batch_fast([text])[0].ids
        return [real for token_id in ids for real in real_ids.get(token_id, (token_id,))]

    def added_tokens(self) -> dict[str, AddedToken]:
        tokens = self._tokenizer.get_added_tokens_decoder().items()
        return {token.content: AddedToken(token_id, token.special) for token_id, token in tokens}

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        ids = [token_id for token_id in token_ids if 0 <= token_id < _ID_LIMIT]
        return self._tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)

    def token_to_id(self, piece: Piece) -> int | None:
        return self._tokenizer.token_to_id(piece) if isinstance(piece, str) else None

    def id_to_token(self, token_id: int) -> Piece | None:
        return self._tokenizer.id_to_token(token_id) if 0 <= token_id < _ID_LIMIT else None

    def get_vocab(self) -> dict[Piece, int]:
        return dict(self._tokenizer.get_vocab().items())
