"""Calls that are JSON objects, each with its name beside its arguments."""

import json

from causeway.text.tools.arguments import Calls
from causeway.text.tools.loose_json import mended, read_object
from causeway.text.tools.reader import NAME, Pattern, Reader, Reading

NAME_KEYS = ("name", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_HEADS = [Pattern(f'{{"name": "{NAME}", "{key}": {{') for key in _ARGUMENT_KEYS]


class AsObjects:
    """{"name": ..., "arguments": ...}: one, or several in a row or in a list."""

    def read(self, reader: Reader, calls: Calls, name: str) -> Reading[None]:
        before = reader.at
        yield from reader.skip("[")
        if (yield from reader.peek()) != "{":
            reader.at = before
            return
        first = len(calls.made)
        while (yield from reader.peek()) == "{":
            start = reader.at
            count = len(calls.made)
            yield from _read_object(reader, calls)
            if len(calls.made) == count:
                reader.at = reader.at if count == first else start
                return
            yield from reader.skip(",;]")


def _read_object(reader: Reader, calls: Calls) -> Reading[None]:
    start = reader.at
    for head in _HEADS:
        if (found := (yield from reader.take(head))) and found["name"] in calls.tools:
            reader.at -= 1
            yield from read_object(reader, calls.begin(found["name"]).add)
            yield from reader.skip()
            if (yield from reader.peek()) in (",", "}"):
                yield from reader.enclosed(len, depth=1)  # any keys after the arguments
            return
        reader.at = start
    # Its keys come in another order, or it has no arguments, or it is no call.
    pieces: list[str] = []
    yield from read_object(reader, pieces.append)
    try:
        call = json.loads("".join(pieces))
        name = next(call[key] for key in NAME_KEYS if key in call)
        given = (call[key] for key in _ARGUMENT_KEYS if key in call)
        arguments: object = next(given, {} if len(call) == 1 else None)
        text = (arguments or "{}") if isinstance(arguments, str) else json.dumps(arguments)
        if name in calls.tools and text.lstrip().startswith("{"):
            calls.begin(name, mended(text))
    except (ValueError, StopIteration, TypeError, RecursionError):
        pass
