"""Copying a tokenizer to another folder, with changes."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paddle_moe.config import Config
from paddle_moe.text.config import CONFIG_FILE, FOLLOWS_PADDLENLP, SPECIAL_TOKENS_FILE
from paddle_moe.text.files import read_bytes
from paddle_moe.text.paddlenlp_compat.chat_template import TurnTemplate
from paddle_moe.text.template_files import JINJA_FILE, TURNS_FILE, Template
from paddle_moe.text.tokenizer import TOKENIZER_FILES, Tokenizer


def _to_json(values: Mapping[str, Any]) -> bytes:
    return json.dumps(values, ensure_ascii=False, indent=2).encode()


def save_tokenizer(
    tokenizer: Tokenizer,
    target: Path,
    options: Mapping[str, Any],
    special_tokens: Mapping[str, Any],
    template: Template | None,
) -> list[Path]:
    """Replaces the tokenizer in `target`. `options` and `special_tokens` override its config."""
    settings, source = tokenizer.settings, tokenizer.settings.folder
    files = {
        name: read_bytes(source / name) for name in TOKENIZER_FILES if (source / name).exists()
    }
    config = {**Config.read(source / CONFIG_FILE, optional=True).given, **options, **special_tokens}
    config |= {
        "tokenizer_class": settings.tokenizer_class,
        FOLLOWS_PADDLENLP: settings.follows_paddlenlp,
    }
    if template is not tokenizer.template:
        config.pop("chat_template", None)
        files = {name: data for name, data in files.items() if name not in (JINJA_FILE, TURNS_FILE)}
        if isinstance(template, TurnTemplate):
            files[TURNS_FILE] = _to_json(template.parts)
        elif template:
            files[JINJA_FILE] = template.source.encode()
    files[CONFIG_FILE] = _to_json(config)
    files[SPECIAL_TOKENS_FILE] = _to_json(
        {**Config.read(source / SPECIAL_TOKENS_FILE, optional=True).given, **special_tokens}
    )

    target.mkdir(parents=True, exist_ok=True)
    for name in TOKENIZER_FILES:
        # An earlier tokenizer's file could win over these, and a link could lead into a cache.
        (target / name).unlink(missing_ok=True)
        if name in files:
            (target / name).write_bytes(files[name])
    return [target / name for name in files]
