"""The flags and the ending that every command over a file shares."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from causeway.base import jsonio
from causeway.base.errors import CausewayError, must_be
from causeway.base.validation import Value, option
from causeway.cli import terminal
from causeway.cli.flags import Given, flags
from causeway.jobs.driver import Driver, Workers
from causeway.jobs.job import Tally, check_output, run_job
from causeway.jobs.payloads import RowTemplate
from causeway.jobs.source import FORMATS, Source
from causeway.jobs.tasks import TaskBuilder

SOME_ROWS_FAILED = 3  # an exit status


class InputFlags(Value):
    input: Path | None = option(None, "JSONL, a JSON array, CSV, TSV, Parquet, .xlsx or lines.")
    column: str | None = option(None, "Which holds the text, if not a usual one.")
    format: str | None = option(None, f"The input's: {', '.join(FORMATS)}.")
    encoding: str | None = option(None, "The input's, if not UTF-8 or UTF-16, such as cp1252.")
    sheet: str | None = option(None, "A workbook's, if several hold a table.")


def open_source(given: Given, column: str | None = None, also: Sequence[str] = ()) -> Source:
    """`column` is one that the file must have, if the flags name none. Any of `also` will do."""
    chosen = InputFlags(**given)
    if chosen.input is None:
        raise CausewayError("give --input FILE")
    return Source(
        chosen.input, chosen.column or column, chosen.format, chosen.encoding, chosen.sheet, also
    )


def _flag(name: str, meaning: str, metavar: str | None = None) -> Any:
    return typer.Option(
        name, help=meaning, metavar=metavar, rich_help_panel="Files", show_default=False
    )


input_flags = flags("input", InputFlags, "Files")
OutputPath = Annotated[
    Path | None, _flag("--output", "A .jsonl, .csv, .tsv, .parquet or .xlsx file.", "FILE")
]
Overwrite = Annotated[bool, _flag("--overwrite", "Start again, whatever the output holds.")]
Ray = Annotated[str | None, _flag("--ray", "Spread the rows over this Ray cluster.", "ADDRESS")]
Chat = Annotated[bool, typer.Option("--chat", help="Send each text as a user's turn.")]
Raw = Annotated[
    bool, typer.Option("--raw", help="Send each text as it is, without the chat template.")
]
Template = Annotated[
    str | None,
    typer.Option(metavar="TEXT", help="Make each prompt from this, with {column} in it."),
]
MoreParameters = Annotated[
    str, typer.Option("--parameters", metavar="JSON", help="Any other parameters, as an object.")
]


def read_parameters(text: str) -> dict[str, Any]:
    found = jsonio.loads(text, "--parameters")
    if not isinstance(found, dict):
        raise must_be("--parameters", "a JSON object", found)
    return found


def read_template(text: str | None, input: Given) -> RowTemplate | None:
    if text is not None and "column" in input:
        raise CausewayError("--template names its own columns: leave out --column")
    return None if text is None else RowTemplate(text)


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
        input: Given,
        output: Path | None,
        overwrite: bool,
        column: str | None = None,
        also: Sequence[str] = (),
    ) -> None:
        if "input" not in input or output is None:
            raise CausewayError("give both --input FILE and --output FILE")
        self.source = open_source(input, column, also)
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
