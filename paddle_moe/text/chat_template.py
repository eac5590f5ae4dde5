"""Chat templates: Jinja programs that come with a checkpoint, and so run in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

Messages = Sequence[Mapping[str, Any]]


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, leaves HTML and non-ASCII characters as they are."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _GenerationTag],
        )
        sandbox.filters["tojson"] = _to_json
        helpers = {
            "raise_exception": _raise_exception,
            "strftime_now": lambda form: datetime.now().strftime(form),
        }
        try:
            self._template = sandbox.from_string(source, {**helpers, **special_tokens})
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(
                f"the chat template has an error on line {error.lineno}: {error.message}"
            ) from None

    def render(self, messages: Messages, **variables: Any) -> str:
        if isinstance(messages, str | Mapping) or not messages:
            raise ValueError("messages must be a list of one or more {'role': ..., 'content': ...}")
        for index, message in enumerate(messages):
            if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
                raise ValueError(f"messages[{index}] must be a dict with a 'role'")
            if not isinstance(message.get("content"), str) and "tool_calls" not in message:
                raise ValueError(f"messages[{index}] must have a 'content' that is a string")
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return self._template.render({**defaults, **variables, "messages": messages})
        except Exception as error:  # a template can raise whatever its expressions can
            raise ValueError(f"the chat template failed: {error}") from None
