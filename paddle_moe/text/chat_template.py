"""Chat templates: Jinja programs that come with a checkpoint, and so run in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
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


SANDBOX = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
)
SANDBOX.filters["tojson"] = _to_json
SANDBOX.globals["raise_exception"] = _raise_exception
SANDBOX.globals["strftime_now"] = lambda form: datetime.now().strftime(form)


def keeping_last_newline(source: str) -> str:
    """Jinja drops one newline from the end of a source, which PaddleNLP's environment keeps."""
    return source + "\n"


# Templates hold only their source, as a compiled one cannot be copied or pickled.
@lru_cache
def compile_template(source: str) -> jinja2.Template:
    try:
        return SANDBOX.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(
            f"the chat template has an error on line {error.lineno}: {error.message}"
        ) from None


def run_template(source: str, variables: Mapping[str, Any]) -> str:
    template = compile_template(source)
    try:
        return template.render(variables)
    except Exception as error:  # a template can raise whatever its expressions can
        raise ValueError(f"the chat template failed: {error}") from None


def check_messages(messages: Messages) -> None:
    if isinstance(messages, str | Mapping) or not messages:
        raise ValueError("messages must be a list of one or more {'role': ..., 'content': ...}")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise ValueError(f"messages[{index}] must be a dict with a 'role'")
        if not isinstance(message.get("content"), str) and "tool_calls" not in message:
            raise ValueError(f"messages[{index}] must have a 'content' that is a string")


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens

    def render(self, messages: Messages, **variables: Any) -> str:
        check_messages(messages)
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        return run_template(
            self.source, {**self._special_tokens, **defaults, **variables, "messages": messages}
        )
