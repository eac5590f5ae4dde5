"""A checkpoint's tokenizer, with its special tokens and chat template."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paddle_moe.text.chat_template import Messages
from paddle_moe.text.formats import VOCABULARY_FILES, load_codec, vocabulary_files
from paddle_moe.text.settings import ADDED_TOKENS_FILE, CONFIG_FILE, SPECIAL_TOKENS_FILE, Settings
from paddle_moe.text.template_files import JINJA_FILE, TURNS_FILE, own_template, read_template

TOKENIZER_FILES: tuple[str, ...] = (
    *VOCABULARY_FILES,
    CONFIG_FILE,
    SPECIAL_TOKENS_FILE,
    ADDED_TOKENS_FILE,
    JINJA_FILE,
    TURNS_FILE,
)

# Far above any real text's average.
MAX_CHARACTERS_PER_TOKEN = 32


def has_tokenizer(folder: Path) -> bool:
    return bool(vocabulary_files(Settings(folder)))


class Tokenizer:
    def __init__(self, folder: Path, chat_template: Path | None = None) -> None:
        """`chat_template` replaces the model's own template.

        It is a Jinja file, PaddleNLP's chat_template.json under any name, or a folder with one.
        """
        self.settings = Settings(folder)
        self.codec = load_codec(self.settings)
        self.special_tokens = {role: token.text for role, token in self.codec.named_tokens.items()}
        self.template = (
            read_template(chat_template, self.special_tokens)
            if chat_template
            else own_template(self.settings, self.special_tokens)
        )

    @property
    def eos_token_id(self) -> int | None:
        return self.codec.role_id("eos_token")

    @property
    def has_chat_template(self) -> bool:
        return self.template is not None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"the prompt is not valid Unicode: a lone surrogate at index {error.start}"
            ) from None
        ids = self.codec.encode(text)
        return self.add_frame(ids) if add_special_tokens else ids

    def add_frame(self, token_ids: Sequence[int]) -> list[int]:
        """Puts the special tokens that `encode` adds around the ids of a text."""
        before, after = self.codec.frame
        return [*before, *token_ids, *after]

    def keep_last(
        self, token_ids: Sequence[int], limit: int, *, has_special_tokens: bool
    ) -> list[int]:
        """Cuts from the left to `limit` ids, sparing the special tokens that `encode` added."""
        excess = len(token_ids) - limit
        if excess <= 0:
            return list(token_ids)
        before, after = map(len, self.codec.frame) if has_special_tokens else (0, 0)
        if limit <= before + after:
            raise ValueError(f"a limit of {limit} tokens leaves no room for the text")
        return [*token_ids[:before], *token_ids[before + excess :]]

    def render_chat(self, messages: Messages, **variables: Any) -> str:
        if self.template is None:
            raise ValueError("the model has no chat template; give one with chat_template")
        return self.template.render(messages, **variables)

    def decode(self, token_ids: Sequence[int]) -> str:
        return self.codec.decode(token_ids, skip_special_tokens=True)
