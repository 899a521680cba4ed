"""Excel's .xlsx, through openpyxl. A cell is read as the sheet shows it, by SheetJS's rules."""

import contextlib
import datetime
import functools
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

from causeway.base.errors import first_line
from causeway.jobs.rows import InputError, Row, Shown, as_text
from causeway.jobs.tables import SAMPLE, Header

MOST_ROWS = 2**20 - 1  # under the header
_LONGEST_CELL = 32_767
_EXACT = 10**15  # Excel keeps 15 digits of a number
# XML cannot hold these.
_ILLEGAL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_ESCAPE = re.compile("_x([0-9A-Fa-f]{4})_")

_CUT = " [cut: the .rows.jsonl file has this text whole]"
# Excel shows these two in the reader's own locale, so they are left as ISO dates.
_PLAIN_FORMATS = ("General", "@", "mm-dd-yy", "m/d/yy h:mm")

Grid = dict[int, dict[int, Any]]  # the cells that are not empty, by row and column


def _grids(path: Path) -> dict[str, tuple[bool, Grid]]:
    """Return each sheet's cells, and whether the sheet is hidden."""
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
            grid: Grid = {}
            for line, pair in enumerate(zip(sheet.rows, written.values, strict=True), 1):
                for column, (cell, source) in enumerate(zip(*pair, strict=True), 1):
                    if source is not None and as_text(value := _value(cell, source)).strip():
                        grid.setdefault(line, {})[column] = value
            _fill_merged(sheet, grid)
            sheets[sheet.title] = (sheet.sheet_state != "visible", grid)
    return sheets


def _fill_merged(sheet: Any, grid: Grid) -> None:
    """Give a merged cell to each row that it covers. openpyxl's streaming mode does not."""
    from openpyxl.utils import range_boundaries

    with sheet._get_source() as source:
        for _, element in iterparse(source):
            if element.tag.endswith("}mergeCell"):
                column, top, _, bottom = range_boundaries(element.get("ref"))
                for line in range(top + 1, bottom + 1) if column in grid.get(top, ()) else ():
                    if line in grid:  # a row with nothing else in it is only part of a tall one
                        grid[line][column] = grid[top][column]
            element.clear()


@functools.cache
def _formatter() -> Any:
    import ssf

    return ssf.SSF(errors="raise", locale_support=False)


def _value(cell: Any, written: Any) -> Any:
    value = cell.value
    if cell.data_type == "e":
        shown = Shown(value)
        shown.problem = f"is the error {value}: mend it in the workbook"
    elif value is None and cell.data_type != "str":  # which marks a result of ""
        shown = Shown(getattr(written, "text", written))
        shown.problem = "is a formula with no result: open the workbook, and save it again"
    elif isinstance(value, str):
        return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), value)
    elif value is None or isinstance(value, bool) or cell.number_format in _PLAIN_FORMATS:
        return value
    else:
        try:
            shown = Shown(_formatter().format(cell.number_format, value).strip())
        except Exception:  # the library raises nothing narrower
            shown = Shown(as_text(value))
            shown.problem = f"has the format {cell.number_format!r}, which is unknown: change it"
        shown.value = value
        shown.number_format = cell.number_format
    return shown


def read(path: Path, wanted: Header, sheet: str | None) -> list[Row]:
    """Return the rows of the one sheet that has a wanted column, or of the one that is named."""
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
    tops = {name: min(grid, default=1) for name, grid in grids.items()}
    texts = {
        name: [[as_text(v) for v in grid.get(tops[name] + n, {}).values()] for n in range(SAMPLE)]
        for name, grid in grids.items()
    }
    headers = {name: at for name, rows in texts.items() if (at := wanted.find(rows)) is not None}
    if len(headers) > 1:
        raise InputError(
            f"{path} has tables on the sheets {list(headers)}: choose one with --sheet"
        )
    if not headers:
        raise wanted.missing(max(texts.values(), key=lambda rows: max(map(len, rows)), default=[]))
    ((name, above),) = headers.items()
    table = {line: cells for line, cells in grids[name].items() if line >= tops[name] + above}
    return list(_rows(table, wanted))


def _rows(grid: Grid, wanted: Header) -> Iterator[Row]:
    (_, header), *body = grid.items()
    places = sorted({column for cells in grid.values() for column in cells})
    names = wanted.columns([as_text(header.get(n)) for n in range(places[0], places[-1] + 1)])
    columns = {place: names[place - places[0]] for place in places}
    for line, cells in body:
        if cells != header:
            yield Row(line, {name: cells.get(place) for place, name in columns.items()})


def _cell(sheet: Any, value: Any) -> Any:
    from openpyxl.cell import WriteOnlyCell

    if isinstance(value, Shown) and value.value is not None:
        cell = WriteOnlyCell(sheet, value.value)
        cell.number_format = value.number_format
        return cell
    is_number = (
        isinstance(value, int | float | Decimal) and value == value and -_EXACT < value < _EXACT
    )
    is_time = isinstance(value, datetime.date | datetime.time | datetime.timedelta)
    if value is None or is_number or (is_time and not getattr(value, "tzinfo", None)):
        return value
    text = _ILLEGAL.sub(lambda found: ascii(found[0])[1:-1], as_text(value))
    if len(text) > _LONGEST_CELL:
        text = text[: _LONGEST_CELL - len(_CUT)] + _CUT
    cell = WriteOnlyCell(sheet, text)
    cell.data_type = "s"  # or one that opens with "=" would be a formula
    return cell


def write(
    path: Path, columns: Sequence[str], records: Iterable[dict[str, Any]], source: Path | None
) -> None:
    import openpyxl

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    sheet.append([_cell(sheet, name) for name in columns])
    for record in records:
        sheet.append([_cell(sheet, record.get(name)) for name in columns])
    book.save(path)
