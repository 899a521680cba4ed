"""Running a task over a file."""

import contextlib
import time
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from rich import progress
from rich.console import Console

from causeway.base.errors import CausewayError
from causeway.jobs.driver import Workers
from causeway.jobs.formats import Lines, is_table
from causeway.jobs.journal import NO_JOURNAL, Output, journal_of, refusal
from causeway.jobs.source import Source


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
        return f"{self.tokens / max(self.seconds, 1e-9):,.0f} tokens/s"


def check_output(source: Source, path: Path, overwrite: bool) -> None:
    """What can be refused before the model loads."""
    if is_table(path) and source.is_openai:
        raise CausewayError("OpenAI's batch format is answered in JSONL: name a .jsonl output")
    if not path.parent.is_dir():
        raise CausewayError(
            f"there is no folder {path.parent}: make it, or choose another --output"
        )
    if path.exists() and path.samefile(source.path):
        raise CausewayError("the output is the input: choose another --output")
    if path.exists() and path.stat().st_size and not (overwrite or journal_of(path).exists()):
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
        **settings,
    }
    job = {
        "input": source.digest(),
        "model": outline.fingerprint,
        **{k: v for k, v in chosen.items() if v not in (None, False, {})},
    }
    lines = Lines(path, outline.columns, source.columns)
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
        with contextlib.closing(Output(path, job, overwrite)) as output, bar:
            tally = Tally(outline.error_column, resumed=output.rows)
            began = time.perf_counter()
            shown = bar.add_task("", total=source.count, completed=output.rows)
            if output.is_empty:
                output.write(lines.header(), rows=0)
            for record in workers.records(islice(source, output.rows, None), output.rows):
                output.write(lines.line(record), errors=bool(record.get(outline.error_column)))
                tally.tokens = workers.tokens
                tally.seconds = time.perf_counter() - began
                bar.update(shown, completed=output.rows, description=tally.speed)
            output.save(finished=True)
    except OSError as error:
        raise CausewayError(
            f"cannot write {path} ({error.strerror}): put that right, and run this again to go on"
        ) from None
    tally.rows = output.rows
    tally.errors = output.errors
    return tally
