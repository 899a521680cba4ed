"""Records as lines of JSONL or CSV."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from causeway.base.errors import CausewayError
from causeway.jobs.rows import as_json, as_text
from causeway.jobs.tasks import Record
from causeway.jobs.typed import WRITERS, spool_of

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
JSON_LINES = (".jsonl", ".ndjson")
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"\s*[+-]?[\d.,]+([eE][+-]?\d+)?%?\s*")


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, default=as_json, allow_nan=False)
    except ValueError:  # JSON has no NaN and no infinity
        return _json(json.loads(json.dumps(value, default=as_json), parse_constant=lambda _: None))


def _encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # half a surrogate pair, as JSON spells it


def check_name(path: Path) -> None:
    if path.suffix.lower() not in (*_DELIMITERS, *WRITERS, *JSON_LINES):
        raise CausewayError(
            f"the output's name must end in .jsonl, .csv, .tsv, .parquet or .xlsx, got {path}"
        )


def read_records(path: Path) -> Iterator[Record]:
    """Of an output that `Lines` wrote. A table's cells come back as text."""
    delimiter = _DELIMITERS.get(path.suffix.lower())
    with spool_of(path).open(encoding="utf-8-sig", newline="") as file:
        yield from csv.DictReader(file, delimiter=delimiter) if delimiter else map(json.loads, file)


def written_columns(path: Path) -> list[str] | None:
    """Return the header of a table that a job has begun, or None for JSON Lines."""
    if not (delimiter := _DELIMITERS.get(path.suffix.lower())):
        return None
    with path.open(encoding="utf-8-sig", newline="") as file:
        header = next(csv.reader(file, delimiter=delimiter))
    return [name[1:] if name[:1] == "'" and _FORMULA.match(name[1:]) else name for name in header]


class Lines:
    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self._delimiter = _DELIMITERS.get(path.suffix.lower())
        self._columns = columns

    def header(self) -> bytes:
        """Without the byte-order mark, Excel would not read UTF-8."""
        return (
            codecs.BOM_UTF8 + self._row(map(self._cell, self._columns)) if self._delimiter else b""
        )

    def line(self, record: Record) -> bytes:
        if not self._delimiter:
            return _encode(_json(record) + "\n")
        return self._row(self._cell(record.get(column)) for column in self._columns)

    def _cell(self, value: Any) -> str:
        """An apostrophe keeps a spreadsheet from running text as a formula."""
        if not isinstance(value, str):
            return as_text(value)
        return f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value

    def _row(self, cells: Iterable[str]) -> bytes:
        text = io.StringIO()
        csv.writer(text, delimiter=self._delimiter or ",").writerow(cells)
        return _encode(text.getvalue().replace("\0", "\\x00"))
