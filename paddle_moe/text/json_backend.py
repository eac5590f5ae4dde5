"""tokenizer.json, which describes a whole tokenizer."""

import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path

import tokenizers

from paddle_moe.text.backend import LLAMA_TOKENS, AddedToken, Codec, Piece
from paddle_moe.text.config import Settings, Token
from paddle_moe.text.files import damaged, read_text

# In PaddleNLP and transformers 4 these take BOS and EOS from the config, not tokenizer.json.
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
        else:
            self._add_tokens_as_transformers(settings)
        self.frame = (
            settings.llama_frame(self.role_id("bos_token"), self.role_id("eos_token"))
            if is_llama
            else self._configured_frame(settings)
        )

    def _add_tokens_as_transformers(self, settings: Settings) -> None:
        known, special = set(self.added_tokens()), settings.special_tokens(self.named_tokens)
        listed = [token for _, token in sorted(settings.added_tokens().items())]
        added = [
            token for token in listed if settings.lists_added_tokens or token.text not in known
        ]
        known.update(token.text for token in added)
        new = []
        for token in [*added, *(token for token in special.values() if token.text not in known)]:
            is_special = token.text in special or token.has("special")
            flags = {"normalized": not is_special, **(token.flags or {}), "special": is_special}
            new.append(tokenizers.AddedToken(token.text, **flags))
        self._tokenizer.add_tokens(new)

    def _configured_frame(self, settings: Settings) -> tuple[list[int], list[int]]:
        """tokenizer.json's, unless the config asks for BOS, or is a Llama's and says otherwise."""
        before, after = self._described_frame()
        if settings.follows_paddlenlp:
            return before, after
        is_llama = settings.tokenizer_class in _LLAMA_CLASSES
        for side, role in ((before, "bos_token"), (after, "eos_token")):
            wanted, token_id = settings.config.get(f"add_{role}"), self.role_id(role)
            if token_id is None:
                continue
            if wanted is True and not side and (is_llama or role == "bos_token"):
                side.append(token_id)
            elif wanted is False and is_llama and token_id in side:
                side.remove(token_id)
        return before, after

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

    def encode_parts(self, parts: Sequence[str], control_ids: Mapping[str, int]) -> list[int]:
        # A second tokenizer, over the same vocabulary, knows the control tokens by secret names. So
        # the whole text passes through the normaliser and the pre-tokenizer as it always does.
        twin, secret = tokenizers.Tokenizer(self._tokenizer.model), secrets.token_hex(16)
        for stage in ("normalizer", "pre_tokenizer"):
            if step := getattr(self._tokenizer, stage):
                setattr(twin, stage, step)
        aliases = {text: f"{secret}{token_id}." for text, token_id in control_ids.items()}
        tokens = self._tokenizer.get_added_tokens_decoder()
        for token_id, token in tokens.items():
            if alias := aliases.get(token.content):
                strips = {"lstrip": token.lstrip, "rstrip": token.rstrip}
                tokens[token_id] = tokenizers.AddedToken(alias, normalized=False, **strips)
        twin.add_tokens(list(tokens.values()))
        real_ids = {
            token_id: self.spell(text)
            for text, token_id in control_ids.items()
            if token_id < self.base_size and token_id != self.role_id("unk_token")
        } | {twin.token_to_id(token.content): [token_id] for token_id, token in tokens.items()}
        text = "".join(aliases[part] if at % 2 else part for at, part in enumerate(parts))
        ids = twin.encode_batch_fast([text])[0].ids
        return [real for token_id in ids for real in real_ids.get(token_id, (token_id,))]

    def added_tokens(self) -> dict[str, AddedToken]:
        tokens = self._tokenizer.get_added_tokens_decoder().items()
        return {token.content: AddedToken(token_id, token.special) for token_id, token in tokens}

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        ids = [token_id for token_id in token_ids if 0 <= token_id < _ID_LIMIT]
        return self._tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)

    def piece_id(self, piece: Piece) -> int | None:
        return self._tokenizer.token_to_id(piece) if isinstance(piece, str) else None

    def piece(self, token_id: int) -> Piece | None:
        return self._tokenizer.id_to_token(token_id) if 0 <= token_id < _ID_LIMIT else None

    def vocabulary(self) -> dict[Piece, int]:
        return dict(self._tokenizer.get_vocab().items())
