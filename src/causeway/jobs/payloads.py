"""The payload that each row of a file stands for."""

import string
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from causeway.base.errors import RequestError, brief, first_line
from causeway.jobs.rows import InputError, Row, as_text
from causeway.jobs.source import Source
from causeway.service.parameters import ALIASES


class RowTemplate:
    """A text with {column} in it. It is parsed once, so a cell's own braces mean nothing."""

    def __init__(self, text: str) -> None:
        try:
            parts = list(string.Formatter().parse(text))
        except ValueError as error:
            raise InputError(
                f"--template cannot be read ({first_line(error)}): write a brace as {{{{ or }}}}"
            ) from None
        # A column's name may hold the characters that would begin a format.
        self._parts = [
            (before, name and name + (f"!{kind}" if kind else "") + (f":{spec}" if spec else ""))
            for before, name, spec, kind in parts
        ]
        self.columns = [name for _, name in self._parts if name]
        if not self.columns or "" in (name for _, name in self._parts):
            raise InputError(f"--template must name columns, as in {{text}}, got {brief(text)}")

    def bind(self, source: Source) -> None:
        """Finds each of its columns, in any case."""
        fix = "--template, where a brace is {{ or }}"
        self._parts = [(b, name and source.column_named([name], fix)) for b, name in self._parts]

    def fill(self, row: Row) -> str:
        if absent := [name for _, name in self._parts if name and name not in row.fields]:
            raise RequestError(f"this row has no {absent[0]!r}")
        return "".join(b + (as_text(row.fields[name]) if name else "") for b, name in self._parts)


@dataclass(frozen=True)
class Payloads:
    source: Source
    parameters: Mapping[str, Any] = field(default_factory=dict)
    chat: bool = False  # a text is a user's turn
    template: RowTemplate | None = None
    context_column: str | None = None

    def of(self, row: Row, index: int) -> dict[str, Any]:
        """Only a JSON row with `inputs` or `messages` is a payload. Other columns are mere data."""
        payload: dict[str, Any]
        if self.template:
            payload = {"inputs": self.template.fill(row)}
        elif self.source.holds_payloads and row.fields.keys() & {"inputs", "messages"}:
            payload = dict(row.fields)
        elif (text := self.source.text_of(row)) is None:
            raise RequestError(f"this row has no {self.source.column!r}")
        else:
            payload = {"inputs": text}
        if self.chat and isinstance(payload.get("inputs"), str) and payload["inputs"]:
            payload["inputs"] = [{"role": "user", "content": payload["inputs"]}]
        if self.context_column:
            payload["context"] = row.fields.get(self.context_column)
        if self.parameters and isinstance(own := payload.get("parameters") or {}, dict):
            given = {name: value for name, value in own.items() if value is not None}
            payload["parameters"] = with_defaults(payload | given, self.parameters, index) | given
        return payload


def with_defaults(
    own: Mapping[str, Any], defaults: Mapping[str, Any], index: int
) -> dict[str, Any]:
    """The job's parameters that a row does not set itself. Each row has a seed of its own."""
    taken = {ALIASES.get(name, name) for name, value in own.items() if value is not None}
    added = {
        name: value for name, value in defaults.items() if ALIASES.get(name, name) not in taken
    }
    if added.get("seed", -1) != -1:
        added["seed"] = (added["seed"] + index) % 2**64
    return added
