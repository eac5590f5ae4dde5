"""A checkpoint's tokenizer.json, with its special tokens and chat template."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from paddle_moe.checkpoint.config import CheckpointError, Config
from paddle_moe.text.chat_template import ChatTemplate, Messages


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None


def _special_tokens(*configs: Config) -> dict[str, str]:
    """Such as {"bos_token": "<s>"}. A later config wins."""
    tokens = {}
    for config in configs:
        for name, value in config.items():
            text = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(text, str):
                tokens[name] = text
    return tokens


def _template_source(folder: Path, config: Config) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return _read_text(folder / "chat_template.jinja")
    source = config.get("chat_template")
    if isinstance(source, list):
        named = (Config(entry, f"{config.origin}: chat_template") for entry in source)
        source = next(
            (entry.get("template") for entry in named if entry.get("name") == "default"), None
        )
    if not isinstance(source, str | None):
        raise config.refuse("chat_template", "must be a string")
    return source


class Tokenizer:
    def __init__(self, folder: Path, chat_template: Path | None = None) -> None:
        """`chat_template` is a Jinja file to use instead of the model's own template."""
        path = folder / "tokenizer.json"
        description = _read_text(path)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(description)
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"{path} is damaged: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        config = Config.read(folder / "tokenizer_config.json", optional=True)
        self._special_tokens = _special_tokens(
            Config.read(folder / "special_tokens_map.json", optional=True), config
        )
        self._template_source = (
            _read_text(chat_template) if chat_template else _template_source(folder, config)
        )

    @property
    def eos_token_id(self) -> int | None:
        return self._tokenizer.token_to_id(self._special_tokens.get("eos_token", ""))

    @property
    def has_chat_template(self) -> bool:
        return self._template_source is not None

    @cached_property
    def _template(self) -> ChatTemplate:
        if self._template_source is None:
            raise ValueError("the model has no chat template; give one with chat_template")
        return ChatTemplate(self._template_source, self._special_tokens)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"the prompt is not valid Unicode: a lone surrogate at index {error.start}"
            ) from None
        return self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[
            0
        ].ids

    def render_chat(self, messages: Messages, **variables: Any) -> str:
        return self._template.render(messages, **variables)

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer.decode(token_ids, skip_special_tokens=True)
