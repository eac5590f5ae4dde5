"""A folder's tokenizer_config.json and its companion files, read by the rules of transformers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from paddle_moe.config import Config, ModelFolder
from paddle_moe.text.chat_template import ChatTemplate
from paddle_moe.text.files import read_text, read_token_ids

CONFIG_FILE = "tokenizer_config.json"
SPECIAL_TOKENS_FILE = "special_tokens_map.json"
ADDED_TOKENS_FILE = "added_tokens.json"
JINJA_FILE = "chat_template.jinja"
SENTENCEPIECE_FILE = "sentencepiece.bpe.model"
MODEL_FILE = "tokenizer.model"
KIMI_FILE = "tiktoken.model"
KIMI_CLASS = "TikTokenTokenizer"
ERNIE_CLASSES = ("Ernie4_5_Tokenizer", "Ernie4_5Tokenizer", "ErnieBotTokenizer")
LLAMA_CLASSES = ("LlamaTokenizer", "LlamaTokenizerFast", "DeepseekTokenizerFast")
LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
# New tokens get their ids in this order, and a token with two names keeps the flags of the first.
TOKEN_NAMES = tuple(f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_FLAGS = ("lstrip", "rstrip", "normalized", "single_word", "special")

# The special ids that go before a text, and those that go after it.
Affixes = tuple[list[int], list[int]]
IdByName = Callable[[str], int | None]


@dataclass(frozen=True)
class TokenSpec:
    text: str
    flags: Mapping[str, bool] | None = None
    """The options of an `AddedToken`, or None if the token was given as a bare string."""

    def has(self, flag: str) -> bool:
        return bool(self.flags and self.flags.get(flag))

    def with_flags(self, **flags: bool) -> "TokenSpec":
        return TokenSpec(self.text, {**(self.flags or {}), **flags})


def parse_token(value: Any) -> TokenSpec | None:
    if isinstance(value, dict) and isinstance(text := value.get("content"), str):
        return TokenSpec(text, {flag: bool(value[flag]) for flag in _FLAGS if flag in value})
    return TokenSpec(value) if isinstance(value, str) else None


def _required_token(value: Any, source: Config, key: str) -> TokenSpec:
    token = parse_token(value)
    if token is None or not token.text:
        raise source.refuse(key, f"must hold tokens, got {value!r}")
    return token


def _implied_class(folder: ModelFolder, model_type: str) -> str:
    if model_type.startswith("qwen"):
        return "Qwen2Tokenizer"
    if model_type.startswith("ernie4_5"):
        return ERNIE_CLASSES[0]
    if (folder / KIMI_FILE).exists():
        return KIMI_CLASS
    has_model = any((folder / name).exists() for name in (SENTENCEPIECE_FILE, MODEL_FILE))
    return "LlamaTokenizer" if has_model else "PreTrainedTokenizerFast"


class TokenizerConfig:
    """Holds every rule on which tokenizer libraries differ, so the backends need none."""

    prefers_tokenizer_json = True
    """Whether tokenizer.json wins over the vocabulary files of the tokenizer class."""
    json_default_tokens: Mapping[str, str] = {}
    encode_special_tokens = False
    """The option of that name in the `tokenizers` library."""
    honours_special_flag = True
    """Whether `"special": true` is enough to make decoding skip an added token."""
    uses_sentencepiece_bos_eos = False
    """Whether Llama 2's BOS and EOS are the model file's, whichever tokens the config names."""
    llama3_applies_nfc = False
    llama3_reads_added_tokens = True

    def __init__(self, folder: ModelFolder, values: Config, model_config: Config) -> None:
        self.folder, self.values = folder, values
        self.tokenizer_class = str(
            values.get("tokenizer_class", model_config.get("tokenizer_class"))
            or _implied_class(folder, str(model_config.get("model_type")))
        )
        # A config that lists its added tokens replaces added_tokens.json and wins over the map.
        self.lists_added_tokens = "added_tokens_decoder" in values
        self._token_map = Config.read(folder / SPECIAL_TOKENS_FILE, optional=True)
        # The files that name special tokens. The later one wins.
        self._sources = [values, self._token_map][:: -1 if self.lists_added_tokens else 1]

    def named_tokens(self, defaults: Mapping[str, str]) -> dict[str, TokenSpec]:
        """The tokens by name, such as "bos_token". A null in the config cancels a default."""
        given = self.values.given
        tokens = {name: TokenSpec(text) for name, text in defaults.items() if name not in given}
        for source in self._sources:
            for name, value in source.items():
                if name.endswith("_token") and (token := parse_token(value)):
                    tokens[name] = token
        return tokens

    def special_tokens(self, named: Mapping[str, TokenSpec]) -> dict[str, TokenSpec]:
        """The named tokens and the additional special tokens, by their text."""
        tokens = [named[name] for name in TOKEN_NAMES if name in named and named[name].text]
        key = "additional_special_tokens"
        sources = [source for source in self._sources if key in source]
        for source in sources[-1:] if self.lists_added_tokens else sources:
            tokens += [_required_token(value, source, key) for value in source.sequence(key)]
        if isinstance(extra := self.values.get("extra_special_tokens"), list | dict):
            values = extra.values() if isinstance(extra, dict) else extra
            tokens += filter(None, map(parse_token, values))
        first_by_text: dict[str, TokenSpec] = {}
        for token in tokens:
            first_by_text.setdefault(token.text, token)
        return first_by_text

    def added_tokens(self) -> dict[int, TokenSpec]:
        if not self.lists_added_tokens:
            ids = read_token_ids(self.folder / ADDED_TOKENS_FILE, optional=True)
            return {token_id: TokenSpec(text) for text, token_id in ids.items()}
        listed = self.values.section("added_tokens_decoder")
        for key, _ in listed.items():
            if not key.isdecimal():
                raise listed.refuse(key, "is not a token id")
        return {int(key): _required_token(value, listed, key) for key, value in listed.items()}

    def tokens_to_match(
        self, added: dict[str, TokenSpec], special: dict[str, TokenSpec]
    ) -> dict[str, TokenSpec]:
        """The tokens that are recognised in a text, with the flags that apply there."""
        return special | added

    def llama_affixes(self, bos: int | None, eos: int | None) -> Affixes:
        def affix(key: str, default: bool, token_id: int | None) -> list[int]:
            if not self.values.flag(key, default):
                return []
            if token_id is None:
                raise self.values.refuse(key, "asks for a token that the vocabulary lacks")
            return [token_id]

        return affix("add_bos_token", True, bos), affix("add_eos_token", False, eos)

    def json_tokens_to_add(self, known: set[str]) -> list[list[TokenSpec]]:
        """The batches of tokens to add to a tokenizer.json that has the `known` added tokens."""
        special = self.special_tokens(self.named_tokens(self.json_default_tokens))
        listed = [token for _, token in sorted(self.added_tokens().items())]
        new = [token for token in listed if self.lists_added_tokens or token.text not in known]
        known = known | {token.text for token in new}
        new += (token for token in special.values() if token.text not in known)
        return [
            [token.with_flags(special=True) if token.text in special else token for token in new]
        ]

    def json_affixes(self, post_processor: Affixes, id_of: IdByName) -> Affixes:
        """Any config may add BOS to the post-processor's ids. As in transformers 4, a Llama's may
        also add EOS and remove either."""
        is_llama = self.tokenizer_class in LLAMA_CLASSES
        for affix, name in zip(post_processor, ("bos_token", "eos_token"), strict=True):
            wanted, token_id = self.values.get(f"add_{name}"), id_of(name)
            if token_id is None:
                continue
            if wanted is True and not affix and (is_llama or name == "bos_token"):
                affix.append(token_id)
            elif wanted is False and is_llama and token_id in affix:
                affix.remove(token_id)
        return post_processor

    def chat_template(self, special_tokens: Mapping[str, str]) -> ChatTemplate | None:
        path = self.folder / JINJA_FILE
        source = read_text(path) if path.exists() else self._inline_template()
        return None if source is None else ChatTemplate(source, special_tokens)

    def _inline_template(self) -> str | None:
        source = self.values.get("chat_template")
        if isinstance(source, list):
            entries = (Config(entry, f"{self.values.origin}: chat_template") for entry in source)
            source = next((e.get("template") for e in entries if e.get("name") == "default"), None)
        if not isinstance(source, str | None):
            raise self.values.refuse("chat_template", "must be a string")
        return source
