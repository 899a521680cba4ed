"""Parquet, through pyarrow."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from causeway.base.errors import first_line
from causeway.jobs.rows import InputError, Row, as_text

_BATCH = 128  # rows
_GROUP = 64 * 2**20  # bytes of a row group that is written


def _open(path: Path) -> Any:
    """Without these settings, pyarrow reads a whole row group, which is often the whole file."""
    from pyarrow import parquet

    return parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)


def _without_nanoseconds(kind: Any, as_text: bool) -> Any:
    import pyarrow

    def inner(field: Any) -> Any:
        return field.with_type(_without_nanoseconds(field.type, as_text))

    if getattr(kind, "unit", None) == "ns":
        name = str(kind).partition("[")[0]
        zone = [kind.tz] if name == "timestamp" else []
        return pyarrow.string() if as_text else getattr(pyarrow, name)("us", *zone)
    if "[ns" not in str(kind):
        return kind
    if pyarrow.types.is_struct(kind):
        return pyarrow.struct(list(map(inner, kind)))
    if pyarrow.types.is_map(kind):
        return pyarrow.map_(inner(kind.key_field), inner(kind.item_field))
    return pyarrow.large_list(inner(kind.value_field))


def _values(column: Any) -> list[Any]:
    """Python's times have no nanoseconds, so those that need them are read as text."""
    import pyarrow

    try:
        column = column.cast(_without_nanoseconds(column.type, as_text=False))
    except pyarrow.ArrowInvalid:
        column = column.cast(_without_nanoseconds(column.type, as_text=True))
    return list(column.to_pylist())


def read(path: Path) -> Iterator[Row]:
    import pyarrow

    try:
        with _open(path) as file:
            names = file.schema_arrow.names
            if twice := [name for name in names if names.count(name) > 1]:
                raise InputError(f"{path} has two columns named {twice[0]!r}: rename one")
            batches = (map(_values, batch.columns) for batch in file.iter_batches(_BATCH))
            rows = (row for columns in batches for row in zip(*columns, strict=True))
            for number, row in enumerate(rows, 1):
                yield Row(number, dict(zip(names, row, strict=True)))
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

    copied = parquet.read_schema(source).names if source else []
    values: dict[str, list[Any]] = {name: [] for name in columns if name not in copied}
    for record in records:
        for name, column in values.items():
            column.append(record.get(name))
    added = pyarrow.table({name: _column(column) for name, column in values.items()})
    if source is None:
        parquet.write_table(added, path)
        return
    with _open(source) as file:
        schema = pyarrow.schema([*file.schema_arrow, *added.schema], file.schema_arrow.metadata)
        with parquet.ParquetWriter(path, schema) as writer:
            done = 0
            for group in _groups(file):
                beside = added.slice(done, len(group)).columns
                writer.write_table(pyarrow.table([*group.columns, *beside], schema=schema))
                done += len(group)


def _groups(file: Any) -> Iterator[Any]:
    import pyarrow

    batches, size = [], 0
    for batch in file.iter_batches(_BATCH):
        batches.append(batch)
        if (size := size + batch.nbytes) > _GROUP:
            yield pyarrow.Table.from_batches(batches)
            batches, size = [], 0
    if batches:
        yield pyarrow.Table.from_batches(batches)
