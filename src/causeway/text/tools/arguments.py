"""The ways in which a call's arguments are written. Each is read into JSON."""

import ast
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from causeway.text.tools.reader import NAME, Pattern, Reader, Reading

_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_CONSTANTS = {"true": True, "false": False, "null": None}
_CDATA = ("<![CDATA[", "]]>")


@dataclass
class ToolCall:
    name: str
    arguments: str = ""  # JSON, which grows as it streams

    def add(self, text: str) -> None:
        self.arguments += text


@dataclass(frozen=True)
class Calls:
    """Where a parser puts what it finds."""

    tools: Mapping[str, Any]  # each one's schema. A call of any other name is content.
    made: list[ToolCall]

    def begin(self, name: str, arguments: str = "") -> ToolCall:
        self.made.append(ToolCall(name, arguments))
        return self.made[-1]


def _dumps(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    return text.encode(errors="backslashreplace").decode()  # half a surrogate pair stays escaped


def _literal(node: ast.expr) -> Any:
    """Evaluate a Python literal, which may have JSON's constants in it."""
    match node:
        case ast.Name(id=name) if name in _CONSTANTS:
            return _CONSTANTS[name]
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return list(map(_literal, items))
        case ast.Dict(keys=keys, values=values):
            return {k and _literal(k): _literal(v) for k, v in zip(keys, values, strict=True)}
    return ast.literal_eval(node)


class AsJson:
    """{"key": "value"}"""

    def read(self, reader: Reader, calls: Calls, name: str) -> Reading[None]:
        yield from reader.skip()
        if (yield from reader.peek()) == "{":
            yield from reader.enclosed(calls.begin(name).add)


class AsKeywords:
    """(key='value'), as in Python. A call is known only once it is whole."""

    def read(self, reader: Reader, calls: Calls, name: str) -> Reading[None]:
        pieces: list[str] = []
        if (yield from reader.peek()) != "(" or not (
            yield from reader.enclosed(pieces.append, "'\"")
        ):
            return
        text = "".join(pieces)
        # Templates write a line break inside a string as it is.
        for source in (text, text.replace("\n", "\\n")):
            try:
                call = ast.parse(f"f{source}", mode="eval").body
                if (
                    isinstance(call, ast.Call)
                    and not call.args
                    and all(k.arg for k in call.keywords)
                ):
                    calls.begin(name, _dumps({k.arg: _literal(k.value) for k in call.keywords}))
                return
            except _UNREADABLE:
                continue


@dataclass(frozen=True)
class WithQuoteMark:
    """{key:<|"|>value<|"|>}: JSON with bare keys, and a token on both sides of a string."""

    mark: str

    def read(self, reader: Reader, calls: Calls, name: str) -> Reading[None]:
        if (yield from reader.peek()) != "{":
            return
        call = calls.begin(name)
        depth = 0
        while True:
            pieces: list[str] = []
            yield from reader.up_to([self.mark, *"{}:"], pieces.append)
            bare = "".join(pieces)
            if (yield from reader.take_text(self.mark)):
                call.add(bare)
                yield from _string(reader, [self.mark], call)
                continue
            char = yield from reader.peek()
            reader.at += len(char)
            if char == ":":
                bare = re.sub(r"[^\s,][^,]*$", lambda key: _dumps(key[0].strip()), bare)
            call.add(bare.replace("None", "null") if char != ":" else bare)
            call.add(char)
            depth += (char == "{") - (char == "}")
            if not char or not depth:
                return


@dataclass(frozen=True)
class InTags:
    """<parameter=key>value</parameter>. The tool's schema tells a string from other values."""

    opening: Pattern  # with the key as its name
    padding: str  # the white space that the syntax puts before a value
    closing: str  # with the white space that it puts after one

    def read(self, reader: Reader, calls: Calls, name: str) -> Reading[None]:
        call = calls.begin(name, "{")
        separator = ""
        while found := (yield from reader.take(self.opening)):
            key = found["name"]
            call.add(f"{separator}{_dumps(key)}: ")
            separator = ", "
            closing = self.closing.replace(NAME, key)
            ends = [closing, closing.lstrip()]
            yield from reader.take_text(self.padding)
            if (yield from reader.take_text(_CDATA[0])):
                ends = [_CDATA[1] + end for end in ends]
            types = _types_of(calls.tools[name], key)
            if types == {"string"}:
                is_whole = yield from _string(reader, ends, call)
            else:
                pieces: list[str] = []
                if is_whole := (yield from _through(reader, ends, pieces.append)):
                    call.add(_typed("".join(pieces), types))
            if not is_whole:
                return
        call.add("}")


def _through(reader: Reader, ends: list[str], sink: Any) -> Reading[bool]:
    yield from reader.up_to(ends, sink)
    for end in ends:
        if (yield from reader.take_text(end)):
            return True
    return False


def _string(reader: Reader, ends: list[str], call: ToolCall) -> Reading[bool]:
    call.add('"')
    is_whole = yield from _through(reader, ends, lambda text: call.add(_dumps(text)[1:-1]))
    call.add('"' * is_whole)
    return is_whole


def _types_of(schema: Any, key: str) -> set[str]:
    """Return the JSON types that a parameter may have, or none if its schema does not say."""
    try:
        described = schema["properties"][key]
        found: set[str] = set()
        for one in [described, *described.get("anyOf", ()), *described.get("oneOf", ())]:
            kinds = one.get("type", [])
            found.update([kinds] if isinstance(kinds, str) else kinds)
            found.update(_TYPES.get(type(value), "string") for value in one.get("enum", ()))
            found.update(["object"] * ("$ref" in one))
        return found
    except (KeyError, TypeError, AttributeError):
        return set()


def _typed(text: str, types: set[str]) -> str:
    for parse in (json.loads, lambda text: _literal(ast.parse(text.strip(), mode="eval").body)):
        try:
            value = parse(text)
            kind = "null" if value is None else _TYPES.get(type(value))
            fits = kind in types or (kind == "integer" and "number" in types)
            return _dumps(value if kind and (fits or "string" not in types) else text)
        except _UNREADABLE:
            continue
    return _dumps(text)
