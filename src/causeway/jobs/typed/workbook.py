"""Excel's .xlsx, through openpyxl."""

import contextlib
import datetime
import logging
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from causeway.base.errors import brief, first_line
from causeway.jobs.rows import InputError, Row, as_text
from causeway.jobs.tables import headers_among, name_columns, trimmed

logger = logging.getLogger("causeway")

MOST_ROWS = 2**20 - 1  # under the header
_LONGEST_CELL = 32_767
_EXACT = 10**15  # Excel keeps 15 digits of a number
# XML cannot hold these.
_ILLEGAL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_ESCAPE = re.compile("_x([0-9A-Fa-f]{4})_")

Grid = list[tuple[int, list[Any]]]  # the rows that are not empty, with their numbers


def _grids(path: Path) -> dict[str, tuple[bool, Grid]]:
    """Each sheet, and whether it is hidden. A formula is its saved result, or else its text."""
    import openpyxl

    sheets = {}
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # of styles and extensions, which are not read
        results, formulas = (
            openpyxl.load_workbook(stack.enter_context(path.open("rb")), True, data_only=only)
            for only in (True, False)
        )
        for sheet, written in zip(results.worksheets, formulas.worksheets, strict=True):
            for one in (sheet, written):
                one.reset_dimensions()  # some programs save wrong ones
            rows = (
                list(map(_value, *pair)) for pair in zip(sheet.rows, written.values, strict=True)
            )
            grid = [(line, cells) for line, row in enumerate(rows, 1) if (cells := trimmed(row))]
            sheets[sheet.title] = (sheet.sheet_state != "visible", grid)
    return sheets


def _value(cell: Any, written: Any) -> Any:
    if cell.value is None and cell.data_type != "str":  # which marks a result of ""
        return getattr(written, "text", written)
    if isinstance(cell.value, str):
        return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), cell.value)
    return cell.value


def read(path: Path, wanted: Sequence[str], sheet: str | None) -> list[Row]:
    """The one sheet that has a wanted column, or the one that is named."""
    try:
        sheets = _grids(path)
    except Exception as error:  # zipfile's, XML's and openpyxl's own
        raise InputError(
            f"{path} cannot be read as a workbook ({first_line(error)}): "
            "save it again as .xlsx, with no password"
        ) from None
    if sheet is not None and sheet not in sheets:
        raise InputError(f"{path} has no sheet {sheet!r}: give --sheet one of {list(sheets)}")
    grids = {n: grid for n, (hidden, grid) in sheets.items() if n == sheet or not (sheet or hidden)}
    texts = {n: [list(map(as_text, cells)) for _, cells in grid[:200]] for n, grid in grids.items()}
    found = {n: max(headers_among(rows, wanted), default=None) for n, rows in texts.items()}
    headers = {name: header[1] for name, header in found.items() if header}
    if len(headers) > 1:
        raise InputError(
            f"{path} has tables on the sheets {list(headers)}: choose one with --sheet"
        )
    if not headers:
        widest = max((row for rows in texts.values() for row in rows[:20]), key=len, default=[])
        raise InputError(
            f"{path} has no column named {' or '.join(wanted)}; its first row is {brief(widest)}: "
            "give it a header, or choose a column with --column"
        )
    ((name, above),) = headers.items()
    return list(_rows(grids[name][above:], wanted, str(path)))


def _rows(grid: Grid, wanted: Sequence[str], name: str) -> Iterator[Row]:
    margin = min(
        next(n for n, cell in enumerate(cells) if as_text(cell).strip()) for _, cells in grid
    )
    (_, header), *body = ((line, cells[margin:]) for line, cells in grid)
    width = max(len(cells) for _, cells in [(0, header), *body])
    columns = name_columns([*map(as_text, header), *[""] * (width - len(header))], wanted, name)
    for line, cells in body:
        if cells != header:
            yield Row(line, dict(zip(columns, cells + [None] * width, strict=False)))


def _cell(sheet: Any, value: Any) -> Any:
    from openpyxl.cell import WriteOnlyCell

    is_number = (
        isinstance(value, int | float | Decimal) and value == value and -_EXACT < value < _EXACT
    )
    is_time = isinstance(value, datetime.date | datetime.time | datetime.timedelta)
    if value is None or is_number or (is_time and not getattr(value, "tzinfo", None)):
        return value
    text = _ILLEGAL.sub(lambda found: ascii(found[0])[1:-1], as_text(value))
    cell = WriteOnlyCell(sheet, text[:_LONGEST_CELL])
    cell.data_type = "s"  # or one that opens with "=" would be a formula
    return cell


def write(
    path: Path, columns: Sequence[str], records: Iterable[dict[str, Any]], source: Path | None
) -> None:
    import openpyxl

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    sheet.append([_cell(sheet, name) for name in columns])
    cut = 0
    for record in records:
        values = [record.get(name) for name in columns]
        cut += sum(len(as_text(value)) > _LONGEST_CELL for value in values)
        sheet.append([_cell(sheet, value) for value in values])
    book.save(path)
    if cut:
        logger.warning(
            "%d cells were cut to Excel's %d characters: the .rows.jsonl file has them whole",
            cut,
            _LONGEST_CELL,
        )
