"""Reading a JSON object as models write it, into valid JSON as it streams.

Valid JSON passes unchanged. Otherwise keys may be bare, strings may have other quotes or raw line
breaks, constants may be Python's, and commas and closing brackets may be missing or left over.
"""

import json
import re
from enum import Enum, auto

from causeway.text.tools.reader import Reader, Reading, Sink

_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_CLOSERS = {"{": "}", "[": "]"}


class _Next(Enum):
    MEMBER = auto()  # a key, or an item of a list
    COLON = auto()
    VALUE = auto()
    COMMA = auto()


_MISSING = {_Next.COLON: ": null", _Next.VALUE: "null"}


def dumps(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    return text.encode(errors="backslashreplace").decode()  # half a surrogate pair stays escaped


def mended(text: str) -> str:
    reader = Reader()
    reader.text, reader.ended = text.strip(), True
    pieces: list[str] = []
    next(read_object(reader, pieces.append), None)
    return "".join(pieces)


def read_object(reader: Reader, add: Sink, mark: str = "") -> Reading[None]:
    """Read the object that opens here. A `mark` is a further quote, inside which is no escape."""
    closers: list[str] = []
    wanted = _Next.VALUE
    gap = ""  # white space and a comma, which wait for what follows them
    while True:
        start = reader.at
        yield from reader.skip()
        gap += reader.text[start : reader.at]
        char = yield from reader.peek()
        if char and char in ",:}]":
            reader.at += 1
            if char == ":" and wanted is _Next.COLON:
                add(gap + ":")
                wanted, gap = _Next.VALUE, ""
            elif char == "," and wanted is not _Next.MEMBER:
                add(_MISSING.get(wanted, ""))
                wanted, gap = _Next.MEMBER, gap + ","
            elif char in "}]":
                add(_MISSING.get(wanted, "") + gap.replace(",", "") + closers.pop())
                wanted, gap = _Next.COMMA, ""
                if not closers:
                    return
            continue

        at = reader.at
        quote = mark if mark and (yield from reader.take_text(mark)) else char * (char in "\"'")
        is_key = wanted in (_Next.MEMBER, _Next.COMMA) and closers[-1] == "}"
        is_over = not char or char in "<`" or wanted is _Next.COMMA or (is_key and char in "{[")
        if is_over and not quote:
            reader.at = start
            break
        add({_Next.COMMA: ",", _Next.COLON: ":"}.get(wanted, "") + gap)
        wanted, gap = _Next.COLON if is_key else _Next.COMMA, ""
        if quote:
            reader.at = at + len(quote)
            yield from _string(reader, add, quote)
        elif char in _CLOSERS:
            reader.at += 1
            add(char)
            closers.append(_CLOSERS[char])
            wanted = _Next.MEMBER
        else:
            pieces: list[str] = []
            yield from reader.up_to([*",}]<\n", *":" * is_key], pieces.append)
            word = "".join(pieces).rstrip()
            reader.at = at + len(word)
            scalar = _CONSTANTS.get(word, word)
            add(scalar if _SCALAR.fullmatch(scalar) and not is_key else dumps(word))
    if not (reader.is_cut and not char):
        add(_MISSING.get(wanted, "") + "".join(reversed(closers)))


def _string(reader: Reader, add: Sink, quote: str) -> Reading[None]:
    def add_text(text: str) -> None:
        add(dumps(text)[1:-1])

    is_mark = len(quote) > 1
    add('"')
    while (yield from reader.up_to([quote] if is_mark else [quote, "\\"], add_text)):
        if not (yield from reader.take_text(quote)):
            add((yield from _escape(reader)))
            continue
        after = reader.at
        yield from reader.skip()
        following = yield from reader.peek()
        # A quote that text follows was meant as part of the string.
        is_end = is_mark or following in ",:}]<`" or (following == quote and reader.at > after)
        reader.at = after
        if is_end:
            add('"')
            return
        add_text(quote)
    add("" if reader.is_cut else '"')


def _escape(reader: Reader) -> Reading[str]:
    reader.at = start = reader.at + 1
    char = yield from reader.peek()
    if char and char in "\"'\\/bfnrt":
        reader.at += 1
        return char if char == "'" else f"\\{char}"
    while char == "u" and len(reader.text) < start + 5 and not reader.ended:
        yield
    if re.fullmatch("u[0-9A-Fa-f]{4}", code := reader.text[start : start + 5]):
        reader.at += len(code)
        return f"\\{code}"
    return "\\\\"  # as in a Windows path or a regular expression
