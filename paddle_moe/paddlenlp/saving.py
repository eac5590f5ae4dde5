"""Copies a tokenizer's files to another folder, with the changes that a script has made."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paddle_moe.config import Config, read_bytes
from paddle_moe.text.chat_template import ChatTemplate
from paddle_moe.text.config import CONFIG_FILE, JINJA_FILE, SPECIAL_TOKENS_FILE
from paddle_moe.text.paddlenlp_compat.chat_template import TEMPLATE_FILE, PaddleNlpChatTemplate
from paddle_moe.text.paddlenlp_compat.config import FOLLOWS_PADDLENLP, PaddleNlpTokenizerConfig
from paddle_moe.text.tokenizer import TOKENIZER_FILES, Tokenizer


def _to_json(values: Mapping[str, Any]) -> bytes:
    return json.dumps(values, ensure_ascii=False, indent=2).encode()


def save_tokenizer(
    tokenizer: Tokenizer,
    target: Path,
    options: Mapping[str, Any],
    special_tokens: Mapping[str, Any],
    template: ChatTemplate | None,
) -> list[Path]:
    """Replaces the tokenizer in `target`. `options` and `special_tokens` override its config."""
    source = tokenizer.config.folder
    files = {
        name: read_bytes(source / name) for name in TOKENIZER_FILES if (source / name).exists()
    }
    config = {**Config.read(source / CONFIG_FILE, optional=True).given, **options, **special_tokens}
    config["tokenizer_class"] = tokenizer.config.tokenizer_class
    config[FOLLOWS_PADDLENLP] = isinstance(tokenizer.config, PaddleNlpTokenizerConfig)
    if template is not tokenizer.template:
        config.pop("chat_template", None)
        files.pop(JINJA_FILE, None)
        files.pop(TEMPLATE_FILE, None)
        if isinstance(template, PaddleNlpChatTemplate):
            files[TEMPLATE_FILE] = _to_json(template.parts)
        elif template:
            files[JINJA_FILE] = template.source.encode()
    files[CONFIG_FILE] = _to_json(config)
    files[SPECIAL_TOKENS_FILE] = _to_json(
        {**Config.read(source / SPECIAL_TOKENS_FILE, optional=True).given, **special_tokens}
    )

    target.mkdir(parents=True, exist_ok=True)
    for name in TOKENIZER_FILES:
        # A leftover file could override the new ones, and a symlink could point into a cache.
        (target / name).unlink(missing_ok=True)
        if name in files:
            (target / name).write_bytes(files[name])
    return [target / name for name in files]
