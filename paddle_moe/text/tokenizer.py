"""A checkpoint's tokenizer, with its special tokens and chat template."""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from paddle_moe.config import ModelFolder
from paddle_moe.text.chat_template import ChatTemplate, boolean_variable
from paddle_moe.text.config import ADDED_TOKENS_FILE, JINJA_FILE, SPECIAL_TOKENS_FILE
from paddle_moe.text.control_tokens import ControlTokens
from paddle_moe.text.loading import TOKENIZER_FILES as TOKENIZER_FILES
from paddle_moe.text.loading import load_backend, load_chat_template, load_config, vocabulary_files
from paddle_moe.text.messages import Messages, normalize
from paddle_moe.text.patterns import any_of

# An upper bound on the average token length, far above that of any real text.
MAX_CHARACTERS_PER_TOKEN = 32
# Tokenising takes up to 350 bytes a token, so a text that may be too long is counted in slices.
_SLICE_CHARACTERS = 1 << 16
# Cutting a text into slices adds at most this many tokens for each cut.
_TOKENS_PER_CUT = 64


def has_tokenizer(folder: ModelFolder) -> bool:
    return bool(vocabulary_files(load_config(folder)))


def optional_tokenizer_files(folder: ModelFolder, *, important_only: bool = False) -> list[str]:
    """The files that a model need not have, but that would change this folder's tokenizer.

    The only important one is the chat template, and only if the folder has no other.
    """
    config = load_config(folder)
    if important_only:
        return [] if load_chat_template(config, {}) else [JINJA_FILE]
    legacy_files = [] if config.lists_added_tokens else [SPECIAL_TOKENS_FILE, ADDED_TOKENS_FILE]
    return [JINJA_FILE, *legacy_files]


def _require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"the prompt is not valid Unicode: a lone surrogate at index {error.start}"
        ) from None


class Tokenizer:
    def __init__(self, folder: ModelFolder, chat_template: Path | None = None) -> None:
        """`chat_template` is a template's file, or its folder, to use instead of the model's."""
        self.config = load_config(folder)
        self.backend = load_backend(self.config)
        self.special_tokens = {name: each.text for name, each in self.backend.named_tokens.items()}
        self.template = load_chat_template(self.config, self.special_tokens, chat_template)
        self._control_tokens: dict[str, ControlTokens] = {}

    @property
    def eos_token_id(self) -> int | None:
        return self.backend.named_token_id("eos_token")

    @property
    def has_chat_template(self) -> bool:
        return self.template is not None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        _require_unicode(text)
        ids = self.backend.encode(text)
        return self.add_special_tokens(ids) if add_special_tokens else ids

    def surely_exceeds(self, text: str, limit: int) -> bool:
        """A cheap check before encoding: true only if the text has more than `limit` tokens."""
        if len(text) > MAX_CHARACTERS_PER_TOKEN * limit:
            return True
        if len(text) <= _SLICE_CHARACTERS:
            return False
        _require_unicode(text)
        counts = (
            len(self.backend.encode(text[at : at + _SLICE_CHARACTERS])) - _TOKENS_PER_CUT
            for at in range(0, len(text), _SLICE_CHARACTERS)
        )
        return any(count > limit for count in itertools.accumulate(counts))

    def add_special_tokens(self, token_ids: Sequence[int]) -> list[int]:
        """Puts the special tokens that `encode` adds around the ids of a text."""
        before, after = self.backend.affixes
        return [*before, *token_ids, *after]

    def truncate_left(
        self, token_ids: Sequence[int], limit: int, *, has_special_tokens: bool
    ) -> list[int]:
        """Drops ids from the start to fit `limit`, but keeps a BOS or EOS that `encode` added."""
        excess = len(token_ids) - limit
        if excess <= 0:
            return list(token_ids)
        before, after = map(len, self.backend.affixes) if has_special_tokens else (0, 0)
        if limit <= before + after:
            raise ValueError(f"a limit of {limit} tokens leaves no room for the text")
        return [*token_ids[:before], *token_ids[before + excess :]]

    def render_chat(self, messages: Messages, **variables: Any) -> str:
        """The prompt as text. To tokenise it, use `encode_chat`, which guards control tokens."""
        return self._require_template().render(normalize(messages), **variables)

    def encode_chat(
        self,
        messages: Messages,
        variables: Mapping[str, Any],
        *,
        template: ChatTemplate | None = None,
        inspect: Callable[[str], object] = lambda _: None,
    ) -> list[int]:
        """Control tokens come only from the template, unless `allow_control_tokens` is among the
        variables. `inspect` gets the rendered text before it is tokenised."""
        template, messages = template or self._require_template(), normalize(messages)
        text = template.render(messages, **variables)
        inspect(text)
        # The template writes the special tokens, so adding them again would double BOS.
        ids = self.encode(text, add_special_tokens=False)
        if boolean_variable(variables, "allow_control_tokens"):
            return ids
        if template.source not in self._control_tokens:
            self._control_tokens[template.source] = ControlTokens(self.backend, template.source)
        control = self._control_tokens[template.source]
        try:
            return control.protect(text, ids, template, messages, variables)
        except RecursionError:
            raise ValueError("messages or template variables are nested too deeply") from None

    def _require_template(self) -> ChatTemplate:
        if self.template is None:
            raise ValueError("the model has no chat template; give one with chat_template")
        return self.template

    def special_tokens_in(self, texts: Iterable[str]) -> dict[int, str]:
        """The special tokens that occur in the texts, by id."""
        ids, pattern = self._special_ids
        return {ids[found]: found for text in texts for found in pattern.findall(text)}

    @cached_property
    def _special_ids(self) -> tuple[dict[str, int], re.Pattern[str]]:
        ids = {text: each.id for text, each in self.backend.added_tokens().items() if each.special}
        return ids, re.compile(any_of(ids))

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return self.backend.decode(token_ids, skip_special_tokens=skip_special_tokens)
