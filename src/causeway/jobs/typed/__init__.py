"""Parquet files and workbooks, whose cells have types, through their usual libraries.

Neither can be appended to. So a job keeps its records in a spool of JSON Lines, which resumes like
any output, and writes the file itself once, at the end.
"""

import importlib.util
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from causeway.base.errors import CausewayError, install_hint
from causeway.jobs.typed import parquet, workbook

# Each takes the path, the columns, the records, and the input if it is a Parquet file.
Writer = Callable[[Path, Sequence[str], Iterable[dict[str, Any]], Path | None], None]
WRITERS: dict[str, Writer] = {".parquet": parquet.write, ".xlsx": workbook.write}
_LIBRARIES = {".parquet": ["pyarrow"], ".xlsx": ["openpyxl", "ssf"]}


def require_library(suffix: str) -> None:
    for library in _LIBRARIES.get(suffix, ()):
        if not importlib.util.find_spec(library):
            raise CausewayError(f"a {suffix} file needs {library}: {install_hint('tables')}")


def spool_of(output: Path) -> Path:
    """The file that a job appends to."""
    is_typed = output.suffix.lower() in WRITERS
    return output.with_name(f"{output.name}.rows.jsonl") if is_typed else output
