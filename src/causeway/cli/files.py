"""The flags and the ending that every command over a file shares."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from causeway.base.errors import CausewayError
from causeway.cli import terminal
from causeway.jobs.driver import Driver, Workers
from causeway.jobs.job import Tally, check_output, run_job
from causeway.jobs.source import FORMATS, Source
from causeway.jobs.tasks import TaskBuilder

SOME_ROWS_FAILED = 3  # an exit status


def _flag(name: str, meaning: str, metavar: str | None = None) -> Any:
    return typer.Option(
        name, help=meaning, metavar=metavar, rich_help_panel="Files", show_default=False
    )


Input = Annotated[Path | None, _flag("--input", "JSONL, a JSON array, CSV, TSV or lines.", "FILE")]
OutputPath = Annotated[Path | None, _flag("--output", "A .jsonl, .csv or .tsv file.", "FILE")]
Column = Annotated[
    str | None, _flag("--column", "Which holds the text, if not a usual one.", "NAME")
]
Format = Annotated[str | None, _flag("--format", f"The input's: {', '.join(FORMATS)}.", "NAME")]
Encoding = Annotated[
    str | None, _flag("--encoding", "The input's, if not UTF-8, UTF-16 or Windows-1252.", "NAME")
]
Overwrite = Annotated[bool, _flag("--overwrite", "Start again, whatever the output holds.")]
Ray = Annotated[str | None, _flag("--ray", "Spread the rows over this Ray cluster.", "ADDRESS")]


def workers(
    build: TaskBuilder, model: str, options: Mapping[str, Any], cluster: str | None
) -> Workers:
    if cluster is None:
        return Driver(build(model, options))
    from causeway.cluster.pool import Pool  # which imports Ray

    return Pool(cluster, build, model, options)


class Files:
    """Checked as far as they can be before a model loads."""

    def __init__(
        self,
        input: Path | None,
        output: Path | None,
        column: str | None,
        kind: str | None,
        encoding: str | None,
        overwrite: bool,
    ) -> None:
        if input is None or output is None:
            raise CausewayError("give both --input FILE and --output FILE")
        self.source = Source(input, column, kind, encoding)
        self.output = output
        self._overwrite = overwrite
        check_output(self.source, output, overwrite)

    def run(self, workers: Workers, settings: Mapping[str, Any]) -> Tally:
        try:
            tally = run_job(workers, self.source, self.output, settings, self._overwrite)
        except KeyboardInterrupt:
            terminal.note("interrupted: run the same command again to go on")
            raise
        earlier = f" ({tally.resumed} from an earlier run)" if tally.resumed else ""
        failed = (
            f"; {tally.errors} failed, see their {tally.error_column!r}" if tally.errors else ""
        )
        terminal.note(f"{self.output} has {tally.rows} rows{earlier}, at {tally.speed}{failed}")
        return tally


def exit_with(tally: Tally) -> None:
    if tally.errors:
        raise typer.Exit(SOME_ROWS_FAILED)
