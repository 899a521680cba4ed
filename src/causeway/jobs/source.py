"""A job's input file: its format, its columns and its rows."""

import codecs
import functools
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

from causeway.base.errors import brief
from causeway.base.files import version_of
from causeway.jobs import records, tables
from causeway.jobs.rows import InputError, Row, as_text, find_column
from causeway.jobs.typed import parquet, require_library, workbook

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
_TURN = re.compile(r'"(role|from)"\s*:')
_NO_TEXT = re.compile("[\0\udc80-\udcff]")
_ENCODING_FIX = (
    "save it as UTF-8 or .xlsx, or name its encoding with --encoding "
    "(Excel's plain CSV is cp1252 in Western Europe and the Americas)"
)


@functools.lru_cache(maxsize=_MOST_COLUMNS)
def _is_wanted(column: str, wanted: tuple[str, ...]) -> bool:
    return find_column([column], wanted) is not None


class Source:
    """Reads the file through once, so that a fault in it shows before the model loads."""

    def __init__(
        self,
        path: Path,
        column: str | None = None,
        kind: str | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
        also: Sequence[str] = (),
    ) -> None:
        if kind and kind not in FORMATS:
            raise InputError(f"--format must be one of {', '.join(FORMATS)}, got {brief(kind)}")
        if path.is_dir():
            raise InputError(f"{path} is a folder: run one job for each file in it")
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a plain file, which a job must be able to read again")
        self.path = path
        self._version = version_of(path)
        self._wanted = [column] if column else [*_USUAL_COLUMNS, *also]
        self.is_column_given = bool(column)
        self.given_encoding = encoding
        self._header = tables.Header(self._wanted, bool(column), str(path))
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
            with path.open("rb") as file:
                self._encoding = encoding or json.detect_encoding(file.read(4))
            self._check_is_text()
        self.kind = kind or self._guess_format()
        self._workbook = workbook.read(path, self._header, sheet) if kind == "xlsx" else []
        self.holds_payloads = not column and self.kind.startswith("json")
        self.count = 0
        self.columns = dict[str, None]()
        self.parameter_names: set[str] = set()  # that any row has under `parameters`
        self._binary_columns: set[str] = set()
        self.has_conversations = False
        filled: dict[tuple[str, ...], None] = {}  # each set of usual columns that some row fills
        for row in self:
            self.count += 1
            usual = {
                k: v for k, v in row.fields.items() if v and _is_wanted(k, tuple(self._wanted))
            }
            if not (self.holds_payloads and usual.keys() & {"inputs", "messages"}):
                filled[tuple(usual)] = None
            self.has_conversations |= any(_TURN.search(as_text(value)) for value in usual.values())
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
        self.rival_columns = [] if self.is_openai else [names for names in filled if names[1:]]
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

    def text_of(self, row: Row, among: Sequence[str] | None = None) -> object:
        """Return the row's prompt, from whichever of the wanted columns it fills."""
        columns = [self.column] if self.is_column_given else among or list(row.fields)
        filled = [name for name in columns if row.fields.get(name) not in (None, "")]
        value = row.value(
            find_column(filled, self._wanted) or find_column(row.fields, self._wanted) or ""
        )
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
                yield from tables.read_table(file, self._header)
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

    def _open(self, errors: str = "strict") -> TextIO:
        encoding = "utf-8-sig" if codecs.lookup(self._encoding).name == "utf-8" else self._encoding
        return self.path.open(encoding=encoding, errors=errors)

    def _check_is_text(self) -> None:
        try:
            with self._open("surrogateescape") as file:  # which marks each byte that is no text
                for line, text in enumerate(file, 1):
                    if found := _NO_TEXT.search(text):
                        raise InputError(
                            f"{self.path} is not {self._encoding}, as line {line} has the byte "
                            f"0x{ord(found[0]) & 0xFF:02x} after {text[: found.start()][-30:]!r}: "
                            f"{_ENCODING_FIX}"
                        )
        except UnicodeError as error:
            raise InputError(
                f"{self.path} is not {self._encoding} ({error}): {_ENCODING_FIX}"
            ) from None
        except LookupError:
            raise InputError(
                f"--encoding must be a name such as cp1250, got {brief(self._encoding)}"
            ) from None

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
