"""A conversation's messages, checked and put in one form, whichever client wrote them."""

from collections.abc import Mapping, Sequence
from typing import Any

from causeway.base.errors import RequestError, must_be

Message = Mapping[str, Any]

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_MOST_CALLS = 1024  # in a message: each result is looked for among them
_MEDIA = ("image", "audio", "video", "file", "document")


class Parts(str):
    """Content that came in several parts. As a string, it has each on a line of its own."""

    texts: Sequence[str]

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Parts":
        joined = cls("\n".join(texts))
        joined.texts = texts
        return joined


def read_message(message: object, name: str) -> Message:
    """Normalise a message: its content is a string, and empty `tool_calls` are dropped."""
    if not isinstance(message, Mapping):
        raise must_be(name, "an object with a role and content", message)
    if not isinstance(message.get("role"), str) or not message["role"]:
        raise must_be(f"{name}.role", "a role such as 'user'", message.get("role"))
    read = {key: value for key, value in message.items() if value is not None}
    if legacy := read.pop("function_call", None):
        read.setdefault("tool_calls", [{"type": "function", "function": legacy}])
    if read["role"] == "function":
        read["role"] = "tool"
    if calls := read.pop("tool_calls", None):
        if not isinstance(calls, list | tuple) or len(calls) > _MOST_CALLS:
            raise must_be(f"{name}.tool_calls", f"a list of at most {_MOST_CALLS} calls", calls)
        read["tool_calls"] = [_call(c, f"{name}.tool_calls[{n}]") for n, c in enumerate(calls)]
    may_be_empty = read["role"] == "assistant" or (read["role"] == "tool" and "content" in message)
    content = read.get("content", read.get("refusal", "") if may_be_empty else None)
    return read | {"content": read_content(content, f"{name}.content")}


def read_content(content: object, name: str) -> str:
    if isinstance(content, list):
        texts = [_part(part, f"{name}[{n}]") for n, part in enumerate(content)]
        return Parts.of(texts) if len(texts) > 1 else "".join(texts)
    if not isinstance(content, str):
        raise must_be(name, "a string or a list of text parts", content)
    return content


def _part(part: object, name: str) -> str:
    text = part
    if isinstance(part, Mapping):
        kind = str(part.get("type", "text"))
        if medium := next((medium for medium in _MEDIA if medium in kind), None):
            raise RequestError(
                f"{name} is of type {medium}, and Causeway serves text only, also from a "
                "multimodal checkpoint: leave it out",
                name,
            )
        text = part.get("text", part.get("refusal")) if kind in _TEXT_PARTS else None
    if not isinstance(text, str):
        raise must_be(name, "a text part, {'type': 'text', 'text': ...}", part)
    return text


def function_of(entry: object, field: str) -> Mapping[str, Any]:
    """Return the `function` object of a tool, a tool call or a tool choice."""
    function = entry.get("function") if isinstance(entry, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not (
        isinstance(function, Mapping) and isinstance(name, str) and name and name.isprintable()
    ):
        raise must_be(field, "of the form {'type': 'function', 'function': {'name': ...}}", entry)
    return function


def _call(call: Any, name: str) -> Message:
    if isinstance(call, Mapping) and "function" not in call:  # as some templates' examples have it
        call = {"type": "function", "function": call} | {k: call[k] for k in call.keys() & {"id"}}
    function = function_of(call, name)
    return {**call, "function": {"name": function["name"], "arguments": function.get("arguments")}}
