"""Chat templates, run in Jinja's sandbox with the helpers that checkpoints expect."""

import functools
import json
import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from causeway.base.errors import LoadError, RequestError, brief, first_line
from causeway.checkpoint.tokenizer import TokenizerFiles

Message = Mapping[str, Any]


class TemplateRefusal(RequestError):
    """The template will not render these messages."""


class _GenerationTag(Extension):
    """{% generation %} marks text for training. Here it only passes its body through."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), True), lineno=line)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)


def _read_override(option: str | os.PathLike[str]) -> str:
    try:
        is_source = isinstance(option, str) and ("{{" in option or "{%" in option)
        source = str(option) if is_source else Path(option).read_text("utf-8-sig")
        _compile(source)
    except (OSError, UnicodeError, jinja2.TemplateSyntaxError) as error:
        raise LoadError(
            f"chat_template must be a Jinja template or a UTF-8 file that holds one, "
            f"got {brief(os.fspath(option))} ({first_line(error)})"
        ) from None
    return source


class ChatTemplate:
    def __init__(self, files: TokenizerFiles, override: str | os.PathLike[str] | None) -> None:
        self._sources = {"default": _read_override(override)} if override else files.templates
        self._named_tokens = files.named_tokens

    @property
    def exists(self) -> bool:
        return "default" in self._sources

    @property
    def source(self) -> str:
        return self._sources.get("default", "")

    @property
    def knows_tools(self) -> bool:
        return "tool_use" in self._sources or "tools" in self.source

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """The conversation as text, up to where the assistant's reply begins."""
        with_tools = variables.get("tools") and "tool_use" in self._sources
        source = self._sources.get("tool_use" if with_tools else "default")
        if source is None:
            raise RequestError(
                "this checkpoint has no chat template: send plain text, or give one with the "
                "chat_template option (a string or a file)",
                "messages",
            )
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return _compile(source).render(
                {**self._named_tokens, **defaults, **variables, "messages": messages}
            )
        except Exception as error:  # a template is a program, and can fail as any can
            raise TemplateRefusal(
                f"the chat template refused these messages: {first_line(error)}", "messages"
            ) from None
