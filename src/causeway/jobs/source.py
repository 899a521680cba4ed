"""A job's input file: its format, its columns and its rows."""

import codecs
import contextlib
import hashlib
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

import charset_normalizer

from causeway.base.errors import brief
from causeway.base.files import version_of
from causeway.jobs import records, tables
from causeway.jobs.rows import InputError, Row, as_text, find_column
from causeway.jobs.typed import parquet, require_library, workbook

logger = logging.getLogger("causeway")

FORMATS = ("jsonl", "json", "csv", "lines", "parquet", "xlsx")
_TYPED = {".parquet": "parquet", ".xlsx": "xlsx", ".xlsm": "xlsx"}
_USUAL_COLUMNS = (
    "inputs",
    "messages",
    "prompt",
    "question",
    "problem",
    "input",
    "instruction",
    "text",
    "content",
    "sentence",
    "query",
)
_BY_SUFFIX = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "lines",
}
_MOST_COLUMNS = 10_000
_ENCODING_FIX = (
    "name its encoding with --encoding, or save it as .xlsx, or as CSV or JSONL in UTF-8"
)


def _detect_encoding(path: Path) -> str:
    # With no threshold, text is never refused for having many symbols in it.
    found = charset_normalizer.from_path(
        path,
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    if found is None:
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252: {_ENCODING_FIX}")
    if found.encoding == "cp1252":
        logger.warning("reading %s as Windows-1252; if it is not, give --encoding", path)
    return found.encoding


class Source:
    """Reads the file through once, so that a fault in it shows before the model loads."""

    def __init__(
        self,
        path: Path,
        column: str | None = None,
        kind: str | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
    ) -> None:
        if kind and kind not in FORMATS:
            raise InputError(f"--format must be one of {', '.join(FORMATS)}, got {brief(kind)}")
        if path.is_dir():
            raise InputError(f"{path} is a folder: run one job for each file in it")
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a plain file, which a job must be able to read again")
        self.path = path
        self._version = version_of(path)
        self._wanted = [column] if column else _USUAL_COLUMNS
        self.given_encoding = encoding
        self.sheet = sheet
        kind = kind or _TYPED.get(path.suffix.lower())
        self._is_typed = kind in _TYPED.values()
        if (sheet and kind != "xlsx") or (encoding and self._is_typed):
            flag = "--encoding" if encoding and self._is_typed else "--sheet"
            raise InputError(f"{flag} means nothing for a file such as {path}: leave it out")
        if self._is_typed:
            require_library(f".{kind}")
            path.stat()  # a file that is not there says so
        else:
            self._encoding = encoding or _detect_encoding(path)
            self._check_is_text()
        self.kind = kind or self._guess_format()
        self._workbook = workbook.read(path, self._wanted, sheet) if kind == "xlsx" else []
        self.count = 0
        self.columns = dict[str, None]()
        self.parameter_names: set[str] = set()  # that any row has under `parameters`
        self._binary_columns: set[str] = set()
        for row in self:
            self.count += 1
            self._binary_columns |= {k for k, v in row.fields.items() if isinstance(v, bytes)}
            self.columns |= dict.fromkeys(row.fields)
            if isinstance(inner := row.fields.get("parameters"), dict):
                self.parameter_names |= inner.keys()
            if len(self.columns) > _MOST_COLUMNS:
                raise InputError(
                    f"{path} has over {_MOST_COLUMNS} columns: give its rows the same keys"
                )
        if not self.count:
            raise InputError(f"{path} has no rows")
        if not self.columns and (first := next(iter(self))).error:
            raise InputError(f"no row of {path} can be read; line {first.line}: {first.error}")
        self.is_openai = not column and {"custom_id", "body"} <= self.columns.keys()
        self.holds_payloads = not column and self.kind.startswith("json")
        self.column = "body" if self.is_openai else self.column_named(self._wanted, "--column")

    def column_named(self, wanted: Sequence[str], flag: str) -> str:
        if (found := find_column(self.columns, wanted)) is None:
            raise InputError(
                f"{self.path} has no column named {' or '.join(wanted)}; it has "
                f"{brief(list(self.columns))}: choose one with {flag}"
            )
        if found in self._binary_columns:
            raise InputError(
                f"the column {brief(found)} of {self.path} holds bytes: save it as strings, "
                f"or choose another with {flag}"
            )
        return found

    def text_of(self, row: Row) -> object:
        """In a file whose rows have different keys, a row may use any of the wanted names."""
        name = self.column if self.column in row.fields else find_column(row.fields, self._wanted)
        value = row.fields.get(name or "")
        return as_text(value) if self._is_typed and not isinstance(value, list) else value

    def __iter__(self) -> Iterator[Row]:
        for row in self._rows():
            self._check_unchanged()
            yield row
        self._check_unchanged()

    def _check_unchanged(self) -> None:
        if version_of(self.path) != self._version:
            raise InputError(
                f"{self.path} changed while the job was reading it: put it back and run this "
                "again to go on, or start afresh with --overwrite"
            )

    def _rows(self) -> Iterator[Row]:
        if self._is_typed:
            yield from parquet.read(self.path) if self.kind == "parquet" else self._workbook
            return
        with self._open() as file:
            if self.kind == "csv":
                yield from tables.read_table(file, self._wanted, str(self.path))
            elif self.kind == "json":
                yield from records.read_json_values(file, str(self.path))
            else:
                yield from (
                    records.read_lines if self.kind == "lines" else records.read_json_lines
                )(file)

    def digest(self) -> str:
        digest = hashlib.sha256()
        with self.path.open("rb") as file:
            while block := file.read(2**20):
                digest.update(block)
        self._check_unchanged()
        return digest.hexdigest()

    @contextlib.contextmanager
    def _open(self) -> Iterator[TextIO]:
        encoding = "utf-8-sig" if codecs.lookup(self._encoding).name == "utf-8" else self._encoding
        try:
            with self.path.open(encoding=encoding) as file:
                yield file
        except UnicodeError as error:
            raise InputError(
                f"{self.path} is not {self._encoding} ({error}): {_ENCODING_FIX}"
            ) from None

    def _check_is_text(self) -> None:
        try:
            with self._open() as file:
                line = next((n for n, text in enumerate(file, 1) if "\0" in text), None)
        except LookupError:
            raise InputError(
                f"--encoding must be a name such as cp1250, got {brief(self._encoding)}"
            ) from None
        if line:
            raise InputError(
                f"line {line} of {self.path} holds a NUL, as a spreadsheet does: {_ENCODING_FIX}"
            )

    def _guess_format(self) -> str:
        """By the name, except that what the first line is decides between the kinds of JSON."""
        with self._open() as file:
            first = next(
                filter(None, (line.strip() for line in iter(lambda: file.readline(2**16), ""))), ""
            )
        kind = _BY_SUFFIX.get(
            self.path.suffix.lower(), "jsonl" if first.startswith(("{", "[")) else "lines"
        )
        return "json" if kind == "jsonl" and (first.startswith("[") or first == "{") else kind
