"""Offering tools to a model, and making it call one."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from causeway.base.errors import RequestError, must_be
from causeway.text.grammars import Grammar
from causeway.text.template import Message
from causeway.text.tools.syntax import Syntax

_INSTRUCTIONS = (
    "You can call these functions:\n{tools}\nTo call one, reply with\n<tool_call>\n"
    '{{"name": <its name>, "arguments": <a JSON object>}}\n</tool_call>'
)


def _function(entry: object, field: str) -> Mapping[str, Any]:
    function = entry.get("function") if isinstance(entry, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if (
        not isinstance(function, Mapping)
        or not isinstance(name, str)
        or not name.isprintable()
        or not name
    ):
        raise must_be(field, "of the form {'type': 'function', 'function': {'name': ...}}", entry)
    return function


@dataclass(frozen=True)
class Tools:
    offered: Sequence[Any]
    callable: dict[str, Any]  # each one's parameters, by its name
    required: bool
    several: bool

    @classmethod
    def read(cls, tools: Sequence[Any], choice: Any, parallel: bool) -> "Tools":
        functions = [_function(tool, f"tools[{n}]") for n, tool in enumerate(tools)]
        schemas = {function["name"]: function.get("parameters") for function in functions}
        if choice in ("none", "auto"):
            return cls(tools, schemas if choice == "auto" else {}, False, parallel)
        name = _function(choice, "tool_choice")["name"] if isinstance(choice, Mapping) else None
        if not schemas or not (choice == "required" or name in schemas):
            raise must_be(
                "tool_choice", "none, auto, or, given tools, required or one of them", choice
            )
        return cls(tools, {name: schemas[name]} if name else schemas, True, parallel and not name)

    def grammar(self, syntax: Syntax, otherwise: Grammar | None) -> Grammar | None:
        """Of calls. If none is required, a reply in the grammar `otherwise` may come instead."""
        if self.required and otherwise:
            raise RequestError(
                "a required tool call leaves no reply for response_format: give one", "tool_choice"
            )
        if not (self.required or (self.callable and otherwise)):
            return otherwise
        calls = syntax.grammar(self.callable, self.several)
        return calls.or_else(otherwise) if otherwise else calls

    def for_template(self, messages: Sequence[Message], knows_tools: bool) -> tuple[Message, ...]:
        """A template that knows no tools gets them, their calls and their results as plain text."""
        messages = list(map(_with_parsed_arguments, messages))
        if knows_tools:
            return tuple(messages)
        messages = list(map(_as_text, messages))
        if self.callable:
            listed = "\n".join(
                json.dumps(tool["function"], ensure_ascii=False) for tool in self.offered
            )
            first = messages[0]  # which is the user's if there is no system message
            messages[0] = {
                **first,
                "content": f"{_INSTRUCTIONS.format(tools=listed)}\n\n{first['content']}",
            }
        return tuple(messages)


def _with_parsed_arguments(message: Message) -> Message:
    """Clients send arguments as a string of JSON, and templates expect an object."""
    calls = message.get("tool_calls")
    if not calls:
        return {key: value for key, value in message.items() if key != "tool_calls"}
    parsed = []
    for call in calls if isinstance(calls, list) else [{}]:
        function = _function(call, "tool_calls")
        try:
            given = function.get("arguments") or {}
            arguments = json.loads(given) if isinstance(given, str) else given
        except (ValueError, RecursionError):
            raise must_be("a tool call's arguments", "JSON", function["arguments"]) from None
        parsed.append({**call, "function": {"name": function["name"], "arguments": arguments}})
    return {**message, "tool_calls": parsed}


def _as_text(message: Message) -> Message:
    if message["role"] == "tool":
        return {
            "role": "user",
            "content": f"<tool_response>\n{message['content']}\n</tool_response>",
        }
    calls = (
        json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())
    )
    return {
        **message,
        "content": message["content"]
        + "".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls),
    }
