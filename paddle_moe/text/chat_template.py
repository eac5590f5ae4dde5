"""Jinja chat templates. They are code from a checkpoint, so they run in a sandbox."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from paddle_moe.text.messages import Messages

# Marks the end of a message that is to be continued. Its space shows whether the template trims.
_END_MARK = "58230761949 "
_TESTS_FOR_NULL_CONTENT = re.compile(r"content\W* is (not )?none")


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's tokens for a training loss, and changes no text."""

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


# A ChatTemplate holds only its source, because a compiled template cannot be copied or pickled.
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


def boolean_variable(variables: Mapping[str, Any], name: str) -> bool:
    if (value := variables.get(name)) not in (None, False, True):
        raise ValueError(f"{name} must be true or false, got {value!r:.40}")
    return bool(value)


def continues_final_message(variables: Mapping[str, Any], messages: Messages) -> bool:
    wanted = boolean_variable(variables, "continue_final_message")
    if wanted and variables.get("add_generation_prompt"):
        raise ValueError("continue_final_message and add_generation_prompt exclude each other")
    if wanted and messages[-1]["content"] is None:
        raise ValueError("continue_final_message needs a last message with content")
    return wanted


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens

    def render(self, messages: Messages, **variables: Any) -> str:
        """`messages` must have been through `normalize`."""
        continues = continues_final_message(variables, messages)
        if continues:
            *earlier, last = messages
            messages = [*earlier, {**last, "content": last["content"] + _END_MARK}]
        defaults = {"add_generation_prompt": not continues, "tools": None, "documents": None}
        text = self._run(messages, {**self._special_tokens, **defaults, **variables})
        if not continues:
            return text
        start, found, rest = text.rpartition(_END_MARK.strip())
        if not found:
            raise ValueError("continue_final_message: the chat template drops the last message")
        return start if rest.startswith(" ") else start.rstrip()

    def _run(self, messages: Messages, variables: dict[str, Any]) -> str:
        """Most templates fail on a null content, but DeepSeek's needs one to show tool calls."""
        has_null = any(message["content"] is None for message in messages)
        if has_null and _TESTS_FOR_NULL_CONTENT.search(self.source):
            with suppress(ValueError):
                return run_template(self.source, variables | {"messages": messages})
        filled = [{**message, "content": message["content"] or ""} for message in messages]
        return run_template(self.source, variables | {"messages": filled})
