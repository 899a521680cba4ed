"""CSV and TSV, as spreadsheets and programs save them, and the header of any table."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TextIO

from causeway.base.errors import brief
from causeway.jobs.rows import FENCE, InputError, Row, as_text, find_column, plain_name

SAMPLE = 200  # lines, from which a table's layout is worked out
_HEADER_WITHIN = 20  # records: titles and notes may stand above it
_LONGEST_CELL = 2**31 - 1


def trimmed(record: list[Any]) -> list[Any]:
    """Return a record without its empty last cells."""
    end = len(record)
    while end and not as_text(record[end - 1]).strip():
        end -= 1
    return record[:end]


@dataclass(frozen=True)
class Header:
    """What a table's header must have."""

    wanted: Sequence[str]  # one of these names
    is_given: bool  # the user named the column, so a record that has it is no mere data
    file: str

    def find(self, records: list[list[str]]) -> int | None:
        """Return the index of the header, above which only narrower titles may stand."""
        widths = [sum(bool(cell.strip()) for cell in record) for record in records]
        found = None
        for index, record in enumerate(records[:_HEADER_WITHIN]):
            width = widths[index]
            has_title = width == 1 or next(filter(None, widths), 0) < width
            is_set_apart = has_title and index > 0 and not widths[index - 1]
            is_first = max(widths[:index], default=0) < width or is_set_apart
            if not find_column(record, self.wanted) or not (is_first or self.is_given):
                continue
            # An earlier match was a title, if it is narrower than this and most of what follows.
            rest = [later for later in widths[index:] if later]
            is_wider = found is not None and 2 * sum(n > widths[found] for n in rest) > len(rest)
            if found is None or (is_wider and width > widths[found] == 1):
                found = index
        return found

    def missing(self, records: list[list[str]]) -> InputError:
        first = max(records[:_HEADER_WITHIN], key=len, default=[])
        return InputError(
            f"{self.file} has no column named {' or '.join(self.wanted)}; its first row is "
            f"{brief(first)}: give it a header, or choose a column with --column"
        )

    def columns(self, header: list[str]) -> list[str]:
        """Give each column a name of its own."""
        chosen = plain_name(find_column(header, self.wanted) or "")
        if list(map(plain_name, header)).count(chosen) > 1:
            raise InputError(f"{self.file} has two columns named {chosen!r}: rename one")
        seen: Counter[str] = Counter()
        columns = []
        for place, cell in enumerate(header, 1):
            column = cell.strip() or f"column {place}"
            seen[column] += 1
            columns.append(column if seen[column] == 1 else f"{column} ({seen[column]})")
        return columns


def _layout(sample: list[str], header: Header) -> tuple[str, int]:
    """Return the delimiter that gives the widest header, and which record that header is."""
    hint = re.match(r'"?sep=(.)"?\s*$', sample[0])  # Excel's
    usual = "\t,;|" if header.file.lower().endswith(".tsv") else ",;\t|"
    readings = {
        delimiter: list(map(trimmed, csv.reader(sample, delimiter=delimiter)))
        for delimiter in (hint[1] if hint else usual)
    }
    widest = max(readings.values(), key=lambda records: max(map(len, records[:_HEADER_WITHIN])))
    ranks = {}
    for delimiter, records in readings.items():
        if hint:
            records[0] = []
        index = header.find(records)
        # Under a wrong delimiter every line is one cell, and any of them could pass for a header.
        if index is not None and (not index or len(records[index]) > 1 or records is widest):
            overflowing = sum(len(later) > len(records[index]) for later in records[index:])
            ranks[delimiter, index] = (len(records[index]), -overflowing, -index)
    if not ranks:
        raise header.missing(widest)
    return max(ranks, key=ranks.__getitem__)


def _has_bare_quotes(file: TextIO, above: int, width: int) -> bool:
    """Whether a TSV file's quotes are mere text, as most programs but spreadsheets write them.

    They are if every line is a whole row by itself, and some line is not valid as quoted cells.
    """
    file.seek(0)
    is_misquoted = False
    for line in filter(str.strip, islice(file, above + 1, None)):
        if line.count("\t") + 1 < width:
            return False
        try:
            next(csv.reader([line], delimiter="\t", strict=True))
        except csv.Error:
            is_misquoted = True
    return is_misquoted and width > 1


def read_table(file: TextIO, wanted: Header) -> Iterator[Row]:
    name = wanted.file
    csv.field_size_limit(_LONGEST_CELL)
    if not (sample := list(islice(file, SAMPLE))):
        return
    delimiter, above = _layout(sample, wanted)
    is_tsv = delimiter == "\t"
    width = len(trimmed(next(islice(csv.reader(sample, delimiter=delimiter), above, None))))
    is_bare = is_tsv and _has_bare_quotes(file, above, width)
    file.seek(0)
    lenient = csv.reader(file, delimiter=delimiter)
    header = trimmed(next(islice(lenient, above, None)))
    columns = wanted.columns(header)
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])  # "a, b, c"
    reader = csv.reader(
        file,
        delimiter=delimiter,
        strict=True,
        skipinitialspace=spaced,
        quoting=csv.QUOTE_NONE if is_bare else csv.QUOTE_MINIMAL,
    )
    while True:
        line = lenient.line_num + reader.line_num + 1
        try:
            cells = trimmed(next(reader))
        except StopIteration:
            return
        except csv.Error as error:
            if lenient.line_num + reader.line_num > line or "end of data" in str(error):
                # It has swallowed other rows, and there is no telling which.
                raise InputError(
                    f"line {line} of {name} opens a quote that it never closes: fix it"
                ) from None
            yield Row(line, {}, "a quote stands inside a quoted cell: double it")
            continue
        if is_tsv and any("\n" in cell and cell.count("\t") >= width - 1 for cell in cells):
            raise InputError(
                f"line {line} of {name} opens a quote that takes in the next rows: "
                "double each quote and quote the cell, or save the table as CSV"
            )
        fields = dict(zip(columns, cells + [""] * len(columns), strict=False))
        if len(cells) > len(columns):
            yield Row(
                line,
                fields,
                f"{len(cells)} cells under {len(columns)} columns: quote each {delimiter!r}",
            )
        elif cells not in ([], columns, [FENCE]):  # files that were joined repeat their header
            yield Row(line, fields)
