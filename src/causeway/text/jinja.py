"""Jinja's sandbox, with the helpers that chat templates expect."""

import functools
import json
import os
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from causeway.base.errors import LoadError, brief, first_line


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
def compile_template(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)


def read_override(option: str | os.PathLike[str]) -> str:
    try:
        is_source = isinstance(option, str) and ("{{" in option or "{%" in option)
        source = str(option) if is_source else Path(option).read_text("utf-8-sig")
        compile_template(source)
    except (OSError, UnicodeError, jinja2.TemplateSyntaxError) as error:
        raise LoadError(
            f"chat_template must be a Jinja template or a UTF-8 file that holds one, "
            f"got {brief(os.fspath(option))} ({first_line(error)})"
        ) from None
    return source
