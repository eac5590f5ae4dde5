"""Finding a chat template in a model's folder, or at a path that the user gives."""

import re
from collections.abc import Mapping
from pathlib import Path

from paddle_moe.config import Config
from paddle_moe.text.chat_template import ChatTemplate, keeping_last_newline
from paddle_moe.text.config import Settings
from paddle_moe.text.files import read_text
from paddle_moe.text.paddlenlp_compat.chat_template import TurnTemplate

JINJA_FILE = "chat_template.jinja"
TURNS_FILE = "chat_template.json"
_JSON_OBJECT_START = re.compile(r'\s*\{\s*["}]')

Template = ChatTemplate | TurnTemplate


def read_template(path: Path, special_tokens: Mapping[str, str]) -> Template:
    """`path` is a Jinja file, PaddleNLP's JSON under any name, or a folder with TURNS_FILE."""
    if path.is_dir():
        path /= TURNS_FILE
    text = read_text(path)
    if path.suffix == ".json" or _JSON_OBJECT_START.match(text):
        return TurnTemplate(Config.read(path))
    return ChatTemplate(text, special_tokens)


def own_template(settings: Settings, special_tokens: Mapping[str, str]) -> Template | None:
    folder, config = settings.folder, settings.config
    if (folder / TURNS_FILE).exists():
        turns = Config.read(folder / TURNS_FILE)
        # Hugging Face's file of the same name belongs to multimodal processors.
        if "chat_template" not in turns:
            return TurnTemplate(turns)
    source = config.get("chat_template")
    if (folder / JINJA_FILE).exists() and not (settings.follows_paddlenlp and source):
        return ChatTemplate(read_text(folder / JINJA_FILE), special_tokens)
    if isinstance(source, dict) and settings.follows_paddlenlp:
        return TurnTemplate(config.section("chat_template"))
    if isinstance(source, list):
        named = (Config(entry, f"{config.origin}: chat_template") for entry in source)
        source = next(
            (entry.get("template") for entry in named if entry.get("name") == "default"), None
        )
    if source is None:
        return None
    if not isinstance(source, str):
        raise config.refuse("chat_template", "must be a string")
    return ChatTemplate(
        keeping_last_newline(source) if settings.follows_paddlenlp else source, special_tokens
    )
