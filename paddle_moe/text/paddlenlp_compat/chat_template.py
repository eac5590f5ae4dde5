"""PaddleNLP's chat_template.json, with Jinja for the system part, a past turn and the query."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2.meta

from paddle_moe.config import Config, ModelFolder
from paddle_moe.text.chat_template import (
    SANDBOX,
    ChatTemplate,
    compile_template,
    continues_final_message,
    run_template,
)
from paddle_moe.text.files import read_text
from paddle_moe.text.messages import Messages

TEMPLATE_FILE = "chat_template.json"
_JSON_OBJECT_START = re.compile(r'\s*\{\s*["}]')
# PaddleNLP keeps a template's last newline. Our environment drops one, so it is given one more.
_SPARE_NEWLINE = "\n"
_PARTS = ("system", "conversation", "query")


def jinja_template(source: str, special_tokens: Mapping[str, str]) -> ChatTemplate:
    """An ordinary Jinja template that renders as it does in PaddleNLP."""
    return ChatTemplate(source + _SPARE_NEWLINE, special_tokens)


def find_template(folder: ModelFolder) -> ChatTemplate | None:
    if not (folder / TEMPLATE_FILE).exists():
        return None
    parts = Config.read(folder / TEMPLATE_FILE)
    # Hugging Face's file of the same name belongs to multimodal processors.
    return None if "chat_template" in parts else PaddleNlpChatTemplate(parts)


def template_at(path: Path) -> ChatTemplate | None:
    """Reads a chat_template.json under any name, or the one in a folder. None for a Jinja file."""
    path = path / TEMPLATE_FILE if path.is_dir() else path
    is_json = path.suffix == ".json" or _JSON_OBJECT_START.match(read_text(path))
    return PaddleNlpChatTemplate(Config.read(path)) if is_json else None


def _cannot_express(what: str) -> ValueError:
    return ValueError(f"this chat template (PaddleNLP's chat_template.json) cannot express {what}")


class PaddleNlpChatTemplate(ChatTemplate):
    def __init__(self, config: Config) -> None:
        self.parts = dict(config.items())
        if unknown := sorted(self.parts.keys() - _PARTS):
            raise config.refuse(unknown[0], f"is not one of {', '.join(_PARTS)}")
        if not isinstance(config.get("conversation", []), list):
            raise config.refuse("conversation", "must be a list of strings")
        self._variables_read: set[str] = set()
        self._system = self._checked(config, "system", config.get("system", ""))
        self._turn = [
            self._checked(config, "conversation", source)
            for source in config.get("conversation", [])
        ]
        self._query = self._checked(config, "query", config.get("query", "{{ query }}"))
        super().__init__("".join([self._system, *self._turn, self._query]), {})

    def _checked(self, config: Config, key: str, source: Any) -> str:
        if not isinstance(source, str):
            raise config.refuse(key, f"must hold Jinja text, got {source!r}")
        source += _SPARE_NEWLINE
        try:
            compile_template(source)
        except ValueError as error:
            raise config.refuse(key, f"is damaged: {error}") from None
        self._variables_read |= jinja2.meta.find_undeclared_variables(SANDBOX.parse(source))
        return source

    def render(self, messages: Messages, **variables: Any) -> str:
        if continues_final_message(variables, messages):
            if len(messages) < 2 or messages[-1]["role"] != "assistant":
                raise _cannot_express("continue_final_message, unless the assistant speaks last")
            opened = variables | {"continue_final_message": False, "add_generation_prompt": True}
            return self.render(messages[:-1], **opened) + messages[-1]["content"]
        if not variables.get("add_generation_prompt", True):
            raise _cannot_express("add_generation_prompt=False")
        for name in ("tools", "documents"):
            if variables.get(name) and name not in self._variables_read:
                raise _cannot_express(name)
        if any("tool_calls" in message for message in messages):
            raise _cannot_express("tool calls")
        context = {"is_training": False, **variables}
        if messages[0]["role"] == "system":
            if "system" not in self._variables_read:
                raise _cannot_express("a system message, as it reads no variable `system`")
            context["system"], messages = messages[0]["content"], messages[1:]
        past_turns = len(messages) // 2
        if [m["role"] for m in messages] != ["user", "assistant"] * past_turns + ["user"]:
            raise _cannot_express("these messages: user and assistant must alternate, user last")
        if past_turns and "conversation" not in self.parts:
            raise _cannot_express("earlier turns, as it has no `conversation`")

        contents = [message["content"] for message in messages]
        texts = [run_template(self._system, context)]
        context["length"] = past_turns + 1
        for index in range(past_turns):
            # As in PaddleNLP, the query sees the is_first and is_last of the last past turn.
            context |= {"is_first": index == 0, "is_last": False}
            turn = {"user": contents[2 * index], "bot": contents[2 * index + 1], "index": index}
            texts += (run_template(part, context | turn) for part in self._turn)
        query = {"query": contents[-1], "index": past_turns}
        return "".join([*texts, run_template(self._query, context | query)])
