"""The kinds of tools of `/v1/responses`, as the plain functions that a chat template knows."""

import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

from causeway.base.errors import RequestError, brief
from causeway.protocols.base import Json
from causeway.protocols.shapes import objects_of

_INPUT = "input"  # the one argument of a custom tool, which takes free text
_FREE_TEXT = {"type": "object", "properties": {_INPUT: {"type": "string"}}, "required": [_INPUT]}


@dataclass(frozen=True)
class Tool:
    name: Any
    namespace: Any
    is_custom: bool

    def call(self, arguments: str) -> Json:
        """Return the fields of an item that calls it."""
        named = {"name": self.name} | ({"namespace": self.namespace} if self.namespace else {})
        if not self.is_custom:
            return {"type": "function_call", **named, "arguments": arguments}
        try:
            text = next(iter(json.loads(arguments).values()), "")
        except ValueError:  # it has only begun, or it ran out of tokens
            text = ""
        text = text if isinstance(text, str) else json.dumps(text)
        return {"type": "custom_tool_call", **named, "input": text}


class Toolbox:
    """A function has its tool's name, after the namespace's if two tools share one."""

    def __init__(self, given: list[Json]) -> None:
        # Codex always offers a search. Nothing here can run one, so the model is not told of it.
        self.offered = [one for one in given if not str(one.get("type")).startswith("web_search")]
        members: list[tuple[Json, Any]] = []
        for one in self.offered:
            if one.get("type") == "namespace":
                members += (
                    (tool, one.get("name")) for tool in objects_of(one.get("tools"), "tools")
                )
            else:
                members.append((one, None))
        self._counts = Counter(str(tool.get("name")) for tool, _ in members)
        self.functions = [self.function(tool, namespace) for tool, namespace in members]
        tools = (Tool(one.get("name"), space, one["type"] == "custom") for one, space in members)
        self.by_name = {str(self._name(tool.name, tool.namespace)): tool for tool in tools}

    def _name(self, name: Any, namespace: Any) -> Any:
        return f"{namespace}__{name}" if namespace and self._counts[str(name)] > 1 else name

    def function(self, tool: Json, namespace: Any = None) -> Json:
        if tool.get("type") not in ("function", "custom"):
            raise RequestError(
                "only function tools, custom tools and namespaces of them are supported, got "
                f"{brief(tool.get('type'))}: leave it out",
                "tools",
            )
        keys = ("description", "parameters", "strict")
        function = {"name": self._name(tool.get("name"), namespace or tool.get("namespace"))}
        function |= {key: tool[key] for key in keys if tool.get(key) is not None}
        if tool["type"] == "custom":
            function["parameters"] = _FREE_TEXT
            if isinstance(form := tool.get("format"), dict) and form.get("definition"):
                rule = f"Its input follows this {form.get('syntax')} grammar:\n{form['definition']}"
                function["description"] = f"{tool.get('description') or ''}\n{rule}".strip()
        return {"type": "function", "function": function}

    def called(self, item: Json) -> Json:
        """Return an earlier call as a function's."""
        is_custom = item["type"] == "custom_tool_call"
        arguments = {_INPUT: item.get("input")} if is_custom else item.get("arguments")
        return {"name": self._name(item.get("name"), item.get("namespace")), "arguments": arguments}
