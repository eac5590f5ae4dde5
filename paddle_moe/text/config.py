"""What a folder's JSON files say about its tokenizer."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paddle_moe.config import Config
from paddle_moe.text.files import read_token_ids

CONFIG_FILE = "tokenizer_config.json"
SPECIAL_TOKENS_FILE = "special_tokens_map.json"
ADDED_TOKENS_FILE = "added_tokens.json"
PADDLENLP_SENTENCEPIECE_FILE = "sentencepiece.bpe.model"
MODEL_FILE = "tokenizer.model"
KIMI_FILE = "tiktoken.model"
KIMI_CLASS = "TikTokenTokenizer"
ERNIE_CLASSES = ("Ernie4_5_Tokenizer", "Ernie4_5Tokenizer", "ErnieBotTokenizer")
# Our own key in CONFIG_FILE: a tokenizer that is saved alone has no config.json to tell by.
FOLLOWS_PADDLENLP = "follows_paddlenlp"
# In PaddleNLP's order, which numbers new tokens, and gives one with two roles the first's flags.
ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_FLAGS = ("lstrip", "rstrip", "normalized", "single_word", "special")


@dataclass(frozen=True)
class Token:
    text: str
    flags: Mapping[str, bool] | None = None
    """None if the token was given as a bare string."""

    def has(self, flag: str) -> bool:
        return bool(self.flags and self.flags.get(flag))


def _token(value: Any) -> Token | None:
    if isinstance(value, dict) and isinstance(value.get("content"), str):
        return Token(
            value["content"], {flag: bool(value[flag]) for flag in _FLAGS if flag in value}
        )
    return Token(value) if isinstance(value, str) else None


def _required_token(value: Any, config: Config, key: str) -> Token:
    token = _token(value)
    if token is None or not token.text:
        raise config.refuse(key, f"must hold tokens, got {value!r}")
    return token


def _implied_class(folder: Path, model: Mapping[str, Any]) -> str:
    if str(model.get("model_type")).startswith("qwen"):
        return "Qwen2Tokenizer"
    if str(model.get("model_type")).startswith("ernie4_5"):
        return ERNIE_CLASSES[0]
    if (folder / KIMI_FILE).exists():
        return KIMI_CLASS
    has_model = any((folder / name).exists() for name in (PADDLENLP_SENTENCEPIECE_FILE, MODEL_FILE))
    return "LlamaTokenizer" if has_model else "PreTrainedTokenizerFast"


class Settings:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = Config.read(folder / CONFIG_FILE, optional=True)
        model = Config.read(folder / "config.json", optional=True).given
        named_class = self.config.get("tokenizer_class", model.get("tokenizer_class"))
        self.tokenizer_class = str(named_class or _implied_class(folder, model))
        self.follows_paddlenlp = self.config.flag(
            FOLLOWS_PADDLENLP,
            "paddlenlp_version" in model
            or (folder / PADDLENLP_SENTENCEPIECE_FILE).exists()
            or self.tokenizer_class == "Llama3Tokenizer",
        )
        self._token_map = Config.read(folder / SPECIAL_TOKENS_FILE, optional=True)

    @property
    def _by_rising_priority(self) -> list[Config]:
        both = [self.config, self._token_map]
        # transformers prefers the map unless the config is new enough to list the added tokens.
        return both[::-1] if self.lists_added_tokens and not self.follows_paddlenlp else both

    def named_tokens(
        self, defaults: Mapping[str, str], *, config_strings_have_flags: bool = False
    ) -> dict[str, Token]:
        """By role, such as "bos_token". A null in the config cancels a default."""
        tokens = {
            role: Token(text, {} if config_strings_have_flags else None)
            for role, text in defaults.items()
            if role not in self.config.given
        }
        for config in self._by_rising_priority:
            for role, value in config.items():
                if role.endswith("_token") and (token := _token(value)):
                    is_flagged = config_strings_have_flags and config is self.config
                    tokens[role] = Token(token.text, token.flags or {}) if is_flagged else token
        return tokens

    def special_tokens(self, named: Mapping[str, Token]) -> dict[str, Token]:
        """Those of `named` and the additional ones, by text."""
        tokens = [named[role] for role in ROLES if role in named and named[role].text]
        key = "additional_special_tokens"
        configs = [config for config in self._by_rising_priority if key in config]
        for config in (
            configs[-1:] if self.follows_paddlenlp or self.lists_added_tokens else configs
        ):
            if not isinstance(values := config.get(key), list):
                raise config.refuse(key, f"must be a list, got {values!r}")
            tokens += [_required_token(value, config, key) for value in values]
        extra = self.config.get("extra_special_tokens", [])
        if not self.follows_paddlenlp and isinstance(extra, list | dict):
            values = extra.values() if isinstance(extra, dict) else extra
            tokens += filter(None, map(_token, values))
        first_by_text: dict[str, Token] = {}
        for token in tokens:
            first_by_text.setdefault(token.text, token)
        return first_by_text

    @property
    def lists_added_tokens(self) -> bool:
        """Whether the config does, so that ADDED_TOKENS_FILE is not read."""
        return "added_tokens_decoder" in self.config

    def added_tokens(self) -> dict[int, Token]:
        if not self.lists_added_tokens:
            ids = read_token_ids(self.folder / ADDED_TOKENS_FILE, optional=True)
            return {token_id: Token(text) for text, token_id in ids.items()}
        listed = self.config.section("added_tokens_decoder")
        tokens = {}
        for key, value in listed.items():
            if not key.isdecimal():
                raise listed.refuse(key, "is not a token id")
            tokens[int(key)] = _required_token(value, listed, key)
        return tokens

    def llama_frame(self, bos: int | None, eos: int | None) -> tuple[list[int], list[int]]:
        """The ids that Llama's tokenizer classes put before and after a text."""

        def side(key: str, default: bool, token_id: int | None) -> list[int]:
            null_is_false = self.follows_paddlenlp and key in self.config.given
            if not self.config.flag(key, default and not null_is_false):
                return []
            if token_id is None:
                raise self.config.refuse(key, "asks for a token that the vocabulary lacks")
            return [token_id]

        return side("add_bos_token", True, bos), side("add_eos_token", False, eos)
