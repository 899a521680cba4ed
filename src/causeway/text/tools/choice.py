"""Offering tools to a model, and making it call one."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from causeway.base.errors import RequestError, must_be
from causeway.text.grammars import LARGEST, Grammar, json_lark
from causeway.text.messages import function_of
from causeway.text.tools.parser import ReplyFormat
from causeway.text.tools.strict import text_with_calls

_ANY = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


@dataclass(frozen=True)
class ToolChoice:
    offered: Sequence[Any]
    callable: dict[str, Any]  # each one's parameters, by its name
    required: bool
    several: bool

    @property
    def strict(self) -> set[str]:
        """The names of the callable tools whose arguments must fit their schemas."""
        functions = (tool["function"] for tool in self.offered)
        return {one["name"] for one in functions if one.get("strict")} & self.callable.keys()

    @classmethod
    def read(cls, tools: Sequence[Any], choice: Any, parallel: bool) -> "ToolChoice":
        tools = [_with_parameters(tool, f"tools[{n}]") for n, tool in enumerate(tools)]
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
        if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
            choice, schemas = _allowed(choice.get("allowed_tools"), schemas)
        elif isinstance(choice, str) and choice in schemas.keys() - {"none", "auto", "required"}:
            choice = {"function": {"name": choice}}  # as TGI takes it
        if choice in ("none", "auto"):
            return cls(tools, schemas if choice == "auto" else {}, False, parallel)
        name = function_of(choice, "tool_choice")["name"] if isinstance(choice, Mapping) else None
        if not schemas or not (choice == "required" or name in schemas):
            raise must_be(
                "tool_choice", "none, auto, or, given tools, required or one of them", choice
            )
        return cls(tools, {name: schemas[name]} if name else schemas, True, parallel and not name)

    def grammar(self, otherwise: Grammar | None) -> Grammar | None:
        """Return the grammar of the calls. If none is required, `otherwise` may come instead."""
        if self.required and otherwise:
            raise RequestError(
                "a required tool call leaves no reply for response_format: give one", "tool_choice"
            )
        if not (self.required or (self.callable and otherwise)):
            return otherwise
        return self._calls().or_else(otherwise) if otherwise else self._calls()

    def strict_grammar(self, form: ReplyFormat) -> Grammar:
        """Return the grammar of a reply that is free to call, or not to."""
        strict = self.strict
        schemas = [schema if name in strict else _ANY for name, schema in self.callable.items()]
        lark = text_with_calls(form, list(self.callable), self.several)
        return Grammar(lark, _argument_grammars(schemas), "tools", form.marks(calls=True))

    def _calls(self) -> Grammar:
        """Return a grammar for calls as a bare JSON list, which needs no special token."""
        heads = (f'{{"name": {json.dumps(name)}, "arguments": ' for name in self.callable)
        calls = " | ".join(f'{json.dumps(head)} @tool_{n} "}}"' for n, head in enumerate(heads))
        start = 'start: "[" call ' + ('(", " call)* ' if self.several else "") + '"]"'
        parts = _argument_grammars(self.callable.values())
        return Grammar(f"{start}\ncall: {calls}", parts, "tools")


def _argument_grammars(schemas: Iterable[Any]) -> tuple[tuple[str, str], ...]:
    parts = []
    size = 0
    for n, schema in enumerate(schemas):
        if isinstance(schema, dict) and schema:
            schema = {"type": "object", **schema}
        parts.append((f"tool_{n}", json_lark(schema or _NO_ARGUMENTS, "tools")))
        if (size := size + len(parts[-1][1])) > LARGEST:  # it will be refused
            break
    return tuple(parts)


def _with_parameters(tool: Any, field: str) -> Any:
    """Give a tool's schema its usual key. TGI's clients call it `arguments`."""
    function = dict(function_of(tool, field))
    if function.get("parameters") is None and function.get("arguments") is not None:
        function["parameters"] = function.pop("arguments")
    return {**tool, "function": function}


def _allowed(allowed: Any, schemas: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    listed = allowed.get("tools") if isinstance(allowed, Mapping) else None
    if not isinstance(listed, list):
        raise must_be("tool_choice.allowed_tools", "an object with a mode and tools", allowed)
    names = [function_of(tool, "tool_choice.allowed_tools")["name"] for tool in listed]
    if not set(names) <= schemas.keys():
        raise must_be("tool_choice.allowed_tools", "some of the tools", names)
    return allowed.get("mode") or "auto", {name: schemas[name] for name in names}
