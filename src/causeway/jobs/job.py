"""Running a task over a file."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from rich import progress
from rich.console import Console

from causeway.base.errors import CausewayError
from causeway.jobs.driver import Workers
from causeway.jobs.formats import JSON_LINES, Lines, check_name, read_records, written_columns
from causeway.jobs.journal import NO_JOURNAL, OPTIONS, Output, is_begun, journal_of, refusal
from causeway.jobs.source import Source
from causeway.jobs.typed import WRITERS, require_library, spool_of, workbook


@dataclass
class Tally:
    error_column: str
    rows: int = 0
    resumed: int = 0  # rows that an earlier run had done
    errors: int = 0
    tokens: int = 0  # generated or scored
    seconds: float = 0.0

    @property
    def speed(self) -> str:
        seconds = max(self.seconds, 1e-9)
        if self.tokens or self.rows == self.resumed:
            return f"{self.tokens / seconds:,.0f} tokens/s"
        return f"{(self.rows - self.resumed) / seconds:,.2f} rows/s"


def check_output(source: Source, path: Path, overwrite: bool) -> None:
    """What can be refused before the model loads."""
    check_name(path)
    require_library(suffix := path.suffix.lower())
    if suffix == ".xlsx" and source.count > workbook.MOST_ROWS:
        raise CausewayError(
            f"{source.count} rows are more than a sheet holds: write .csv or .parquet"
        )
    if suffix not in JSON_LINES and source.is_openai:
        raise CausewayError("OpenAI's batch format is answered in JSONL: name a .jsonl output")
    if not path.parent.is_dir():
        raise CausewayError(
            f"there is no folder {path.parent}: make it, or choose another --output"
        )
    if path.exists() and path.samefile(source.path):
        raise CausewayError("the output is the input: choose another --output")
    spool = spool_of(path)
    is_ours = journal_of(path).exists() if spool == path else is_begun(spool)
    if path.exists() and path.stat().st_size and not (overwrite or is_ours):
        raise refusal(path, NO_JOURNAL)


def run_job(
    workers: Workers,
    source: Source,
    path: Path,
    settings: Mapping[str, Any],
    overwrite: bool,
) -> Tally:
    """`settings` are those, beside the input and the model, that shape the results."""
    outline = workers.outline()
    chosen = {
        "column": source.column,
        "format": source.kind,
        "encoding": source.given_encoding,
        "sheet": source.sheet,
        **settings,
    }
    job = {
        "input": source.digest(),
        "model": outline.fingerprint,
        OPTIONS: {name: value for name, value in outline.options.items() if value},
        **{k: v for k, v in chosen.items() if v not in (None, False, {})},
    }
    spool = spool_of(path)
    console = Console(stderr=True)
    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("rows, {task.description}"),
        progress.TimeRemainingColumn(),
        console=console,
        disable=not console.is_terminal,
    )
    try:
        with contextlib.closing(Output(spool, job, overwrite)) as output, bar:
            if spool != path and (overwrite or (path.exists() and not path.stat().st_size)):
                path.unlink(missing_ok=True)
            is_written = spool != path and path.exists()
            if is_written and output.rows < source.count:  # a job writes it only at its end
                raise refusal(path, NO_JOURNAL)
            columns = (not output.is_empty and written_columns(spool)) or outline.columns
            lines = Lines(spool, columns)
            tally = Tally(outline.error_column, resumed=output.rows)
            began = time.perf_counter()
            shown = bar.add_task("", total=source.count, completed=output.rows)
            if output.is_empty:
                output.write(lines.header(), rows=0)
            for record in workers.records(islice(source, output.rows, None), output.rows):
                output.write(lines.line(record), errors=bool(record.get(outline.error_column)))
                tally.rows = output.rows
                tally.tokens = workers.tokens
                tally.seconds = time.perf_counter() - began
                bar.update(shown, completed=output.rows, description=tally.speed)
            output.save(finished=True)
            if spool != path and not is_written:
                _write_typed(source, path, outline.columns)
    except OSError as error:
        raise CausewayError(
            f"cannot write {path} ({error.strerror}): put that right, and run this again to go on"
        ) from None
    tally.rows = output.rows
    tally.errors = output.errors
    return tally


def _write_typed(source: Source, path: Path, columns: Sequence[str]) -> None:
    """From the spool, with the input's own cells, whose types JSON has lost."""
    records = (r | row.fields for r, row in zip(read_records(path), source, strict=True))
    draft = path.with_name(f"{path.name}.tmp")
    WRITERS[path.suffix.lower()](
        draft, columns, records, source.path if source.kind == "parquet" else None
    )
    if path.exists():
        draft.unlink()
        raise CausewayError(f"{path} appeared while the job ran: move it, and run this again")
    draft.replace(path)
