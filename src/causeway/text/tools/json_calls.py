"""Calls that are JSON objects with a name and arguments, as several families write them."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from causeway.text.grammars import Grammar, json_lark
from causeway.text.tools.syntax import Output, Parser, Syntax, ToolCall

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


class JsonSyntax(Syntax):
    closer = ""
    # All of a call up to the brace that opens its arguments. The group that matches is its name.
    head = r'\[?\s*\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*'
    lead_in = r"\[\s*|"  # what may stand before a call's first brace

    def parser(self, output: Output, opened: str) -> Parser:
        return _JsonParser(self, output, opened)

    def grammar(self, tools: Mapping[str, Any], several: bool) -> Grammar:
        """A bare JSON list of calls, which needs no special token."""
        heads = (f'{{"name": {json.dumps(name)}, "arguments": ' for name in tools)
        calls = " | ".join(f'{json.dumps(head)} @tool_{n} "}}"' for n, head in enumerate(heads))
        start = 'start: "[" call ' + ('(", " call)* ' if several else "") + '"]"'
        parts = []
        for n, schema in enumerate(tools.values()):
            if isinstance(schema, dict) and schema:
                schema = {"type": "object", **schema}
            parts.append((f"tool_{n}", json_lark(schema or _NO_ARGUMENTS, "tools")))
        return Grammar(f"{start}\ncall: {calls}", tuple(parts), "tools")


class _Depth:
    """How many JSON objects are open."""

    def __init__(self) -> None:
        self.open = 0
        self._quoted = False
        self._escaped = False

    def add(self, char: str) -> None:
        if self._quoted:
            self._quoted = self._escaped or char != '"'
            self._escaped = not self._escaped and char == "\\"
        else:
            self._quoted = char == '"'
            self.open += (char == "{") - (char == "}")


class _JsonParser:
    def __init__(self, syntax: JsonSyntax, output: Output, opened: str) -> None:
        self._head = re.compile(rf"\s*(?:{syntax.head})\{{")
        self._lead_in = re.compile(rf"\s*(?:{syntax.lead_in})")
        self._closer = syntax.closer
        self._output = output
        self._state: Callable[[str], str | None] = self._in_head
        self._opened = opened
        self._held = ""
        self._depth = _Depth()
        self._outside = 0  # how many objects enclose the arguments

    def add(self, char: str) -> str | None:
        return self._state(char)

    def finish(self) -> None:
        if self._state == self._in_head:
            self._output.say(self._opened + self._held)

    def _in_head(self, char: str) -> str | None:
        self._held += char
        self._depth.add(char)
        head = self._head.fullmatch(self._held) if char == "{" else None
        name = head and next(filter(None, head.groups()))
        if name and name in self._output.tools:
            self._outside = self._depth.open - 1
            self._begin(ToolCall(name, "{"), self._in_arguments)
        elif self._depth.open <= 0 and not self._lead_in.fullmatch(self._held):
            if not (call := self._whole_call()):
                self.finish()
                return ""
            self._begin(call, self._between_calls)
        return None

    def _begin(self, call: ToolCall, state: Callable[[str], str | None]) -> None:
        self._output.calls.append(call)
        self._state = state
        self._held = self._opened = ""

    def _whole_call(self) -> ToolCall | None:
        """One whose keys come in another order, or that has no arguments."""
        try:
            call = json.loads(self._held.lstrip().removeprefix("["))
            arguments = call.get(
                "arguments", call.get("parameters", {} if len(call) == 1 else None)
            )
            if call["name"] in self._output.tools and arguments is not None:
                return ToolCall(
                    call["name"], arguments if isinstance(arguments, str) else json.dumps(arguments)
                )
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            pass
        return None

    def _in_arguments(self, char: str) -> None:
        self._output.calls[-1].arguments += char
        self._depth.add(char)
        if self._depth.open == self._outside:
            self._state = self._after_arguments if self._outside else self._between_calls

    def _after_arguments(self, char: str) -> None:
        self._depth.add(char)
        if self._depth.open == 0:
            self._state = self._between_calls

    def _between_calls(self, char: str) -> str | None:
        self._held = (self._held + char).lstrip(" \t\r\n,;]")
        if self._held == "{":
            self._held = ""
            self._depth = _Depth()
            self._state = self._in_head
            return self._in_head("{")
        if self._held == self._closer:
            self._held = ""
        return None if self._closer.startswith(self._held) else self._held
