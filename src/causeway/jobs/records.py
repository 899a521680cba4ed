"""JSON Lines, a JSON array and plain lines, read a row at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from causeway.base.errors import brief
from causeway.jobs.rows import FENCE, InputError, Row

TEXT = "text"  # the column of a row that is a bare text
_READ = 2**16
_GAP = re.compile(r"[\s,]*")


def _row(line: int, value: Any) -> Row:
    if isinstance(value, str):
        return Row(line, {TEXT: value})
    if isinstance(value, dict):
        return Row(line, value)
    return Row(line, {}, f"a row must be an object or a string, got {brief(value)}")


def read_lines(file: TextIO) -> Iterator[Row]:
    for line, text in enumerate(file, 1):
        if text.strip():
            yield Row(line, {TEXT: text.removesuffix("\n")})


def read_json_lines(file: TextIO) -> Iterator[Row]:
    for line, text in enumerate(file, 1):
        if (text := text.lstrip("\ufeff").strip()) and not text.startswith(FENCE):
            try:
                yield _row(line, json.loads(text))
            except (ValueError, RecursionError) as error:
                yield Row(
                    line, {}, f"not valid JSON ({getattr(error, 'msg', 'too big')}): {brief(text)}"
                )


def read_json_values(file: TextIO, name: str) -> Iterator[Row]:
    """The items of an array, or values one after another, with only one in memory at a time.

    The streaming libraries refuse a whole file for one NaN, or for half of a surrogate pair.
    """
    decoder = json.JSONDecoder()
    text = file.read(_READ)
    in_array = text.lstrip().startswith("[")
    end = text.index("[") + 1 if in_array else 0
    start = 0
    line = 1  # of `start`
    while True:
        following = _GAP.match(text, end).end()  # type: ignore[union-attr]
        line += text.count("\n", start, following)
        start = following
        if in_array and text.startswith("]", start):
            if (text[start + 1 :] + file.read()).strip():
                raise InputError(
                    f"{name} goes on after its array ends at line {line}: remove the rest"
                )
            return
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            if more := file.read(max(_READ, len(text) - start)):
                text = text[start:] + more
                start = end = 0
                continue
            if start == len(text) and not in_array:
                return
            problem = getattr(error, "msg", "too big") if start < len(text) else "it ends too soon"
            line += text.count("\n", start, getattr(error, "pos", start))
            raise InputError(
                f"line {line} of {name} is not valid JSON ({problem}): fix it"
            ) from None
        yield _row(line, value)
