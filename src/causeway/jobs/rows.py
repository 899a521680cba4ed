"""A row of a job's input."""

import datetime
import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from causeway.base.errors import CausewayError, RequestError

FENCE = "```"  # around data that was copied from a chat or a page


class InputError(CausewayError):
    """A file that cannot be read as a whole. A fault in one row is that row's `error`."""


class Shown(str):
    """A workbook's cell as the sheet shows it, which keeps the value behind that text."""

    value: Any = None
    number_format = "General"
    problem: str | None = None  # why it cannot be read, if it is an error or has no result


@dataclass(frozen=True)
class Row:
    line: int
    fields: dict[str, Any]
    error: str | None = None

    def value(self, column: str) -> Any:
        """Return a cell that is going to be used, or None if the row lacks it."""
        value = self.fields.get(column)
        if isinstance(value, Shown) and value.problem:
            raise RequestError(f"the cell under {column!r} {value.problem}")
        return None if isinstance(value, float) and math.isnan(value) else value


def as_json(value: Any) -> Any:
    """What JSON has no type for: arrays, and the dates, decimals and bytes of typed tables."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if (
        isinstance(value, datetime.datetime)
        and value.time() == datetime.time()
        and not value.tzinfo
    ):
        value = value.date()  # a workbook has no type for a date alone
    return value.hex() if isinstance(value, bytes) else str(value)


def as_text(value: Any) -> str:
    """A cell as a CSV file would have it."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, dict | list | tuple | bool | int | float) or hasattr(value, "tolist"):
        return json.dumps(value, ensure_ascii=False, default=as_json)
    return str(as_json(value))


def plain_name(name: str) -> str:
    """A column's name without its case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", name).casefold()


def find_column(columns: Iterable[str], wanted: Sequence[str]) -> str | None:
    """The column that has the earliest of the wanted names."""
    by_name = {plain_name(column): column for column in reversed(list(columns))}
    exact = set(by_name.values())
    found = (name if name in exact else by_name.get(plain_name(name)) for name in wanted)
    return next((column for column in found if column is not None), None)
