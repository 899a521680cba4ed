"""`causeway compare`: two handlers, models or adapters on the same payloads."""

import functools
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from causeway.base import pages
from causeway.base.errors import CausewayError, RequestError
from causeway.base.options import read_options
from causeway.cli import files, terminal
from causeway.cli.flags import Given, System, engine_flags, sampling_flags
from causeway.compare.report import MARK, Comparison
from causeway.compare.results import Assignment
from causeway.compare.sides import run_side
from causeway.compare.verdicts import Judge
from causeway.handlers import HANDLERS
from causeway.handlers.loading import handler_loader, is_file
from causeway.jobs.payloads import Payloads
from causeway.jobs.rows import as_text
from causeway.service.parameters import parse_parameters

_VARYING = ["speed", "seed"]  # keys of Causeway's own replies that no two runs share


def _side(letter: str) -> Any:
    return typer.Argument(metavar=letter, help="A handler.py, a model or an adapter.")


@engine_flags
@sampling_flags
@files.input_flags
def compare(
    a: Annotated[str, _side("A")],
    b: Annotated[str, _side("B")],
    output: Annotated[Path, typer.Option(metavar="FILE", help="The page.")] = Path("compare.html"),
    model: Annotated[
        str | None, typer.Option(help="What a handler.py loads. Default: the file's own folder.")
    ] = None,
    handler: Annotated[
        str, typer.Option(help=f"What answers for a model. One of: {', '.join(HANDLERS)}.")
    ] = "standard",
    chat: files.Chat = False,
    system: System = None,
    template: files.Template = None,
    reference: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN", help="Right replies, to measure each model's perplexity on."
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="Of a reply, such as a time. Repeatable."),
    ] = None,
    tolerance: Annotated[float, typer.Option(min=0, help="Between equal numbers.")] = 0.001,
    timeout: Annotated[
        float, typer.Option(min=0, help="Seconds that a side has to start, and for each payload.")
    ] = 900,
    more: files.MoreParameters = "{}",
    *,
    input: Given,
    parameters: Given,
    options: Given,
) -> None:
    """Put the same payloads through A and B. The exit status is 3 if their replies disagree."""
    read_options(options)
    for side in (a, b):
        handler_loader(side if is_file(side) else handler)
    if model and not (is_file(a) or is_file(b)):
        raise CausewayError("--model is for a handler.py, and neither side is one: leave it out")
    if (system or handler != "standard") and is_file(a) and is_file(b):
        raise CausewayError("--handler and --system are for a side that is a model: leave them out")
    pages.check_writable(output, MARK, "a comparison")
    prompt = files.read_template(template, input)
    source = files.open_source(input, prompt.columns[0] if prompt else None)
    if prompt:
        prompt.bind(source)
    shared = files.read_parameters(more) | parse_parameters(parameters).given()
    column = source.column_named([reference], "--reference") if reference else None
    maker = Payloads(source, shared, chat, prompt, reserved=column)
    rows = list(source)
    payloads = []
    for index, row in enumerate(rows):
        try:
            if row.error:
                raise RequestError(row.error)
            payloads.append(maker.of(row, index))
        except RequestError as error:
            raise CausewayError(f"line {row.line} of {source.path}: {error}") from None
    references = [as_text(row.value(column)) for row in rows] if column else []
    work = (payloads, references, not prompt and column == source.column)

    def assignment(side: str, other: str) -> Assignment:
        if not is_file(side):
            return Assignment(handler, side, options | {"system": system}, *work)
        beside = Path(side).resolve().parent
        usual = str(beside) if is_file(other) or any(beside.glob("*config.json")) else other
        return Assignment(side, model or usual, options, *work)

    sides, console = [], Console(stderr=True)
    for letter, side, other in (("A", a, b), ("B", b, a)):
        terminal.note(f"running {letter}, {side}, on {len(payloads)} payloads")
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
            answered = functools.partial(bar.advance, bar.add_task(letter, total=len(payloads)))
            sides.append(run_side(side, assignment(side, other), timeout, answered))
    first, second = sides
    judge = Judge((first.texts, second.texts), _VARYING + (ignore or []), tolerance)
    verdicts = list(map(judge, first.answers, second.answers))
    found = Comparison((a, b), (first, second), [row.line for row in rows], payloads, verdicts)
    output.write_text(found.html(), "utf-8", "backslashreplace")
    print(terminal.harmless("\n".join(found.text())))
    terminal.note(f"wrote {output}")
    if found.stoppages() or not all(verdict.kind.passes for verdict in verdicts):
        raise typer.Exit(files.SOME_ROWS_FAILED)
