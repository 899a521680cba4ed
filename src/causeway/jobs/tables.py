"""CSV and TSV, as spreadsheets save them."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, TextIO

from causeway.base.errors import brief
from causeway.jobs.rows import FENCE, InputError, Row, as_text, find_column, plain_name

_SAMPLE_LINES = 200
_HEADER_WITHIN = 20  # records: titles and notes may stand above it
_LONGEST_CELL = 2**31 - 1


def trimmed(record: list[Any]) -> list[Any]:
    """Without its empty last cells."""
    end = len(record)
    while end and not as_text(record[end - 1]).strip():
        end -= 1
    return record[:end]


def headers_among(
    records: list[list[str]], wanted: Sequence[str]
) -> Iterator[tuple[tuple[int, ...], int]]:
    """The first records that have a wanted column: how like a header each is, and its index."""
    for index, record in enumerate(records[:_HEADER_WITHIN]):
        if find_column(record, wanted):
            overflowing = sum(len(later) > len(record) for later in records[index:])
            yield (len(record), -overflowing, -index), index


def _find_header(sample: list[str], wanted: Sequence[str], name: str) -> tuple[str, int]:
    """The delimiter, and which record is the header: the widest that has a wanted column."""
    hint = re.match(r'"?sep=(.)"?\s*$', sample[0])  # Excel's
    candidates = []
    widest = list[str]()
    for delimiter in [hint[1]] if hint else "\t,;|" if name.endswith(".tsv") else ",;\t|":
        records = list(map(trimmed, csv.reader(sample, delimiter=delimiter)))
        widest = max([widest, *records[:_HEADER_WITHIN]], key=len)
        candidates += [(rank, delimiter, index) for rank, index in headers_among(records, wanted)]
    if not candidates:
        raise InputError(
            f"{name} has no column named {' or '.join(wanted)}; its first row is {brief(widest)}: "
            "give it a header, or choose a column with --column"
        )
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def name_columns(header: list[str], wanted: Sequence[str], name: str) -> list[str]:
    chosen = plain_name(find_column(header, wanted) or "")
    if list(map(plain_name, header)).count(chosen) > 1:
        raise InputError(f"{name} has two columns named {chosen!r}: rename one")
    seen: Counter[str] = Counter()
    columns = []
    for place, cell in enumerate(header, 1):
        column = cell.strip() or f"column {place}"
        seen[column] += 1
        columns.append(column if seen[column] == 1 else f"{column} ({seen[column]})")
    return columns


def read_table(file: TextIO, wanted: Sequence[str], name: str) -> Iterator[Row]:
    csv.field_size_limit(_LONGEST_CELL)
    if not (sample := list(islice(file, _SAMPLE_LINES))):
        return
    delimiter, above = _find_header(sample, wanted, name)
    file.seek(0)
    lenient = csv.reader(file, delimiter=delimiter)
    header = trimmed(next(islice(lenient, above, None)))
    columns = name_columns(header, wanted, name)
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])  # "a, b, c"
    reader = csv.reader(file, delimiter=delimiter, strict=True, skipinitialspace=spaced)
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
        fields = dict(zip(columns, cells + [""] * len(columns), strict=False))
        if len(cells) > len(columns):
            yield Row(
                line,
                fields,
                f"{len(cells)} cells under {len(columns)} columns: quote each {delimiter!r}",
            )
        elif cells not in ([], columns, [FENCE]):  # files that were joined repeat their header
            yield Row(line, fields)
