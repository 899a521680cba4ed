"""The ways in which a call's arguments are written. Each is read into JSON."""

import ast
import functools
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from operator import getitem
from typing import Any

from causeway.text.tools.loose_json import dumps, read_object
from causeway.text.tools.reader import NAME, Pattern, Reader, Reading, Sink

_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_CONSTANTS = {"true": True, "false": False, "null": None}
# A string, or else the name of an argument, which need not be one that Python allows.
_KEYWORD = re.compile(r"""(?s)"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|(?<=[(,])\s*([\w.-]+)\s*=""")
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


@dataclass(frozen=True)
class AsJson:
    """{"key": "value"}, or {key:<|"|>value<|"|>} with a `mark` on both sides of a string."""

    mark: str = ""

    def read(self, reader: Reader, calls: Calls, name: str) -> Reading[None]:
        yield from reader.skip()
        if (yield from reader.peek()) == "{":
            yield from read_object(reader, calls.begin(name).add, self.mark)


class AsKeywords:
    """(key='value'), as in Python. A call is known only once it is whole."""

    def read(self, reader: Reader, calls: Calls, name: str) -> Reading[None]:
        pieces: list[str] = []
        if (yield from reader.peek()) != "(" or not (
            yield from reader.enclosed(pieces.append, "'\"")
        ):
            return
        keys: list[str] = []

        def renamed(found: re.Match[str]) -> str:
            keys.extend(filter(None, [found[1]]))
            return f"k{len(keys)}=" if found[1] else found[0]

        text = _KEYWORD.sub(renamed, "".join(pieces))
        # Templates write a line break inside a string as it is.
        for source in (text, text.replace("\n", "\\n")):
            try:
                call = ast.parse(f"f{source}", mode="eval").body
                if isinstance(call, ast.Call) and not call.args:
                    values = (_literal(keyword.value) for keyword in call.keywords)
                    calls.begin(name, dumps(dict(zip(keys, values, strict=True))))
                return
            except _UNREADABLE:
                continue


@dataclass(frozen=True)
class InTags:
    """<parameter=key>value</parameter>. The tool's schema tells a string from other values."""

    opening: Pattern  # with the key as its name
    padding: str  # the white space that the syntax puts before a value
    closing: str  # with the white space that it puts after one
    tail: tuple[Pattern, ...] = ()  # the tags that end a call

    def read(self, reader: Reader, calls: Calls, name: str) -> Reading[None]:
        for pattern in (self.opening, *self.tail[:1]):
            if (yield from reader.sees(pattern)):
                break
        else:
            if self.tail and not (yield from reader.is_finished()):
                return  # prose that only names the tool
        schema = calls.tools[name]
        declared = schema.get("properties") if isinstance(schema, Mapping) else None
        unseen = dict(declared) if isinstance(declared, Mapping) else {}
        call = calls.begin(name, "{")
        separator = ""
        while found := (yield from reader.take(self.opening)):
            key = found["name"]
            call.add(f"{separator}{dumps(key)}: ")
            separator = ", "
            types = _types_of(unseen.pop(key, None), schema)
            pieces: list[str] = []
            is_text = types == {"string"}
            call.add('"' * is_text)
            sink = (lambda text: call.add(dumps(text)[1:-1])) if is_text else pieces.append
            if not (yield from self._value(reader, key, unseen, sink)):
                return
            call.add('"' if is_text else _typed("".join(pieces), types))
        call.add("}")

    def _value(
        self, reader: Reader, key: str, unseen: Collection[str], sink: Sink
    ) -> Reading[bool]:
        """Give `sink` a value, which may lack its closing tag. Return False if it is cut off."""
        closing = self.closing.replace(NAME, key)
        ends = [closing, closing.lstrip()]
        marks = [closing[: len(closing) - len(ends[1])] + "<", "<"]
        yield from reader.take_text(self.padding)
        if (yield from reader.take_text(_CDATA[0])):
            ends, marks = [_CDATA[1] + end for end in ends], []
        while (yield from reader.up_to([*ends, *marks], sink)):
            for end in ends:
                if (yield from reader.take_text(end)):
                    return True
            following = yield from reader.sees(self.opening)
            if (following and following["name"] in unseen) or (yield from self._ends_call(reader)):
                return True
            sink(reader.text[reader.at])
            reader.at += 1
        return not reader.is_cut

    def _ends_call(self, reader: Reader) -> Reading[bool]:
        start, taken = reader.at, 0
        while taken < len(self.tail) and (yield from reader.take(self.tail[taken])):
            taken += 1
        ends = taken > 0 and (taken > 1 or len(self.tail) == 1 or (yield from reader.is_finished()))
        reader.at = start
        return ends


def _types_of(described: Any, root: Any) -> set[str]:
    """Return the JSON types that a parameter may have, or none if its schema does not say."""
    found: set[str] = set()
    pending, seen = [described], set()
    try:
        while pending:
            if id(one := pending.pop()) in seen:
                continue
            seen.add(id(one))
            kinds = one.get("type", [])
            found.update([kinds] if isinstance(kinds, str) else kinds)
            values = [one["const"]] if "const" in one else one.get("enum", ())
            found.update(_TYPES.get(type(value), "string") for value in values)
            pending += (part for key in ("anyOf", "oneOf", "allOf") for part in one.get(key, ()))
            if "$ref" in one:
                pending.append(functools.reduce(getitem, one["$ref"].split("/")[1:], root))
    except (KeyError, TypeError, AttributeError):
        return set()
    return found


def _typed(text: str, types: set[str]) -> str:
    for parse in (json.loads, lambda text: _literal(ast.parse(text.strip(), mode="eval").body)):
        try:
            value = parse(text)
            kind = "null" if value is None else _TYPES.get(type(value))
            fits = kind in types or (kind == "integer" and "number" in types)
            return dumps(value if kind and (fits or "string" not in types) else text)
        except _UNREADABLE:
            continue
    return dumps(text)
