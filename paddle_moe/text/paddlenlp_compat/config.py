"""Every way in which PaddleNLP reads a tokenizer's config differently from transformers."""

from collections.abc import Mapping

from paddle_moe.config import Config, ModelFolder
from paddle_moe.text.chat_template import ChatTemplate
from paddle_moe.text.config import (
    JINJA_FILE,
    LLAMA_CLASSES,
    LLAMA_TOKENS,
    SENTENCEPIECE_FILE,
    Affixes,
    IdByName,
    TokenizerConfig,
    TokenSpec,
    parse_token,
)
from paddle_moe.text.paddlenlp_compat.chat_template import PaddleNlpChatTemplate, jinja_template

# Our own key in tokenizer_config.json, for a tokenizer that is saved without a config.json.
FOLLOWS_PADDLENLP = "follows_paddlenlp"


def follows_paddlenlp(folder: ModelFolder, values: Config, model_config: Config) -> bool:
    return values.flag(
        FOLLOWS_PADDLENLP,
        "paddlenlp_version" in model_config.given
        or (folder / SENTENCEPIECE_FILE).exists()
        or values.get("tokenizer_class", model_config.get("tokenizer_class")) == "Llama3Tokenizer",
    )


class PaddleNlpTokenizerConfig(TokenizerConfig):
    honours_special_flag = False
    uses_sentencepiece_bos_eos = True
    llama3_applies_nfc = True
    llama3_reads_added_tokens = False

    def __init__(self, folder: ModelFolder, values: Config, model_config: Config) -> None:
        super().__init__(folder, values, model_config)
        # PaddleNLP does not read these two keys, and takes a null add_bos_token as false.
        given = values.given | {"legacy": True, "extra_special_tokens": None}
        if given.get("add_bos_token", True) is None:
            given["add_bos_token"] = False
        # special_tokens_map.json always wins, and its list replaces the config's.
        if "additional_special_tokens" in self._token_map:
            given["additional_special_tokens"] = None
        self.values = Config(given, values.origin)
        self._sources = [self.values, self._token_map]
        self.prefers_tokenizer_json = self.tokenizer_class.endswith("Fast")
        self.json_default_tokens = LLAMA_TOKENS if self.tokenizer_class in LLAMA_CLASSES else {}
        self.encode_special_tokens = values.flag("split_special_tokens")

    def named_tokens(self, defaults: Mapping[str, str]) -> dict[str, TokenSpec]:
        """Qwen2's class turns bare strings into `AddedToken`s, except those of the token map."""
        tokens = super().named_tokens(defaults)
        for name, token in tokens.items() if self.tokenizer_class.startswith("Qwen2") else ():
            if not parse_token(self._token_map.get(name)):
                tokens[name] = token.with_flags()
        return tokens

    def tokens_to_match(
        self, added: dict[str, TokenSpec], special: dict[str, TokenSpec]
    ) -> dict[str, TokenSpec]:
        """A token that is only in `added_tokens_decoder` is not recognised in a text, and a token
        that is given as a bare string strips the whitespace on both its sides."""
        tokens = special if self.lists_added_tokens else added | special
        return {
            text: token.with_flags(lstrip=True, rstrip=True) if token.flags is None else token
            for text, token in tokens.items()
        }

    def json_tokens_to_add(self, known: set[str]) -> list[list[TokenSpec]]:
        added = [token for _, token in sorted(self.added_tokens().items())]
        special = self.special_tokens(self.named_tokens(self.json_default_tokens)).values()
        return [added, [token.with_flags(special=True) for token in special]]

    def json_affixes(self, post_processor: Affixes, id_of: IdByName) -> Affixes:
        """Llama's classes follow the config alone, and the others the post-processor alone."""
        if self.tokenizer_class in LLAMA_CLASSES:
            return self.llama_affixes(id_of("bos_token"), id_of("eos_token"))
        return post_processor

    def chat_template(self, special_tokens: Mapping[str, str]) -> ChatTemplate | None:
        """The config's template wins over the Jinja file, and may be in PaddleNLP's own format."""
        inline = self.values.get("chat_template")
        if not inline and (self.folder / JINJA_FILE).exists():
            return super().chat_template(special_tokens)
        if isinstance(inline, dict):
            return PaddleNlpChatTemplate(self.values.section("chat_template"))
        source = self._inline_template()
        return None if source is None else jinja_template(source, special_tokens)
