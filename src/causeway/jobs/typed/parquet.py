"""Parquet, through pyarrow."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from causeway.base.errors import first_line
from causeway.jobs.rows import InputError, Row, as_text

_BATCH = 1024  # rows


def read(path: Path) -> Iterator[Row]:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            names = file.schema_arrow.names
            if twice := [name for name in names if names.count(name) > 1]:
                raise InputError(f"{path} has two columns named {twice[0]!r}: rename one")
            rows = (row for batch in file.iter_batches(_BATCH) for row in batch.to_pylist())
            yield from (Row(number, fields) for number, fields in enumerate(rows, 1))
    except OverflowError:
        raise InputError(
            f"{path} has a date outside the years 1 to 9999: save that column as strings"
        ) from None
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(
            f"{path} cannot be read as Parquet ({first_line(error)}): save or copy it again"
        ) from None


def _column(values: list[Any]) -> Any:
    """Values of several types, as JSON rows may have under one key, become text."""
    import pyarrow

    try:
        column = pyarrow.array(values)
        if "struct<>" not in str(column.type):  # which Parquet cannot hold
            return column.cast(pyarrow.string()) if column.type == pyarrow.null() else column
    except (pyarrow.ArrowException, OverflowError, UnicodeError):
        pass
    texts = (None if v is None else as_text(v).encode(errors="backslashreplace") for v in values)
    return pyarrow.array(texts, pyarrow.string())


def write(
    path: Path, columns: Sequence[str], records: Iterable[dict[str, Any]], source: Path | None
) -> None:
    """The columns of a Parquet `source` are copied as they are, with their types."""
    import pyarrow
    from pyarrow import parquet

    table = parquet.read_table(source) if source else None
    values: dict[str, list[Any]] = {
        name: [] for name in columns if table is None or name not in table.column_names
    }
    for record in records:
        for name, column in values.items():
            column.append(record.get(name))
    if table is None:
        table = pyarrow.table({name: _column(column) for name, column in values.items()})
    else:
        for name, column in values.items():
            table = table.append_column(name, _column(column))
    parquet.write_table(table, path)
