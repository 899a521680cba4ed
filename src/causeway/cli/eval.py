"""`causeway eval`: which checkpoint of a training run is the best on a test set."""

import importlib.util
import json
from pathlib import Path
from typing import Annotated

import typer

from causeway.base import pages
from causeway.base.errors import CausewayError, RequestError
from causeway.cli import files, terminal
from causeway.cli.flags import Given, engine_flags
from causeway.jobs.payloads import Payloads
from causeway.jobs.references import PROMPT_COLUMNS, REFERENCE_COLUMNS, Example, Examples
from causeway.jobs.rows import Row, find_column
from causeway.ranking import metrics
from causeway.ranking.candidates import find_candidates
from causeway.ranking.running import reply_length, run_candidates


@engine_flags
@files.input_flags
def eval(
    run: Annotated[
        list[str],
        typer.Argument(metavar="RUN...", help="A Trainer's output folder, or models and adapters."),
    ],
    output: Annotated[Path, typer.Option(metavar="FILE", help="The page.")] = Path("eval.html"),
    template: files.Template = None,
    reference: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Which holds the right replies.")
    ] = None,
    raw: files.Raw = False,
    metric: Annotated[
        str | None,
        typer.Option(metavar="NAME", help=f"{', '.join(metrics.METRICS)}, or file.py:function."),
    ] = None,
    by_loss: Annotated[bool, typer.Option("--by-loss", help="Rank by loss, not accuracy.")] = False,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="Of each reply.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the ranking as JSON.")] = False,
    fail_under: Annotated[
        float | None, typer.Option(metavar="0.9", help="Exit with 3 if the best is less accurate.")
    ] = None,
    *,
    input: Given,
    options: Given,
) -> None:
    """Rank checkpoints on a test set, beside their base. Run it again to go on after a stop."""
    if not importlib.util.find_spec("scipy"):
        raise CausewayError("eval needs SciPy for its statistics: run `pip install scipy`")
    from causeway.ranking.standings import MARK, Standings

    pages.check_writable(output, MARK, "an evaluation")
    prompt = files.read_template(template, input)
    source = files.open_source(input, prompt.columns[0] if prompt else None, PROMPT_COLUMNS)
    column = source.column_named([reference], "--reference") if reference else None
    if not column and (prompt or source.column not in ("messages", "conversations")):
        column = find_column(source.columns, REFERENCE_COLUMNS)
    if prompt:
        prompt.bind(source)
        if not column or any(find_column([name], [column]) for name in prompt.columns):
            raise CausewayError("--template needs a --reference, which must not be in the prompt")
    examples = Examples(Payloads(source, chat=not raw, template=prompt, reserved=column))
    rows = [(row, _example(examples, row)) for row in source]
    if not (readable := [example for _, example in rows if example]):
        examples.of(rows[0][0])  # which says why
    chosen = metrics.named(metric or metrics.suitable(readable))
    if chosen.least_tokens and not all(example.prompt for example in readable):
        raise CausewayError(f"{chosen.title} needs a prompt in each row: name one with --reference")
    if fail_under is not None and chosen.mark is None:
        raise CausewayError("--fail-under needs an accuracy, and these rows have only a loss")
    candidates = find_candidates(run, options)
    terminal.note(
        f"{len(rows)} rows, measured by {chosen.title}"
        + " (--metric chooses another)" * (not metric)
    )
    results = run_candidates(
        candidates,
        examples,
        options,
        lambda service: (
            (chosen.least_tokens and max_new_tokens)
            or reply_length(service, readable, chosen.least_tokens)
        ),
        {"template": template, "reference column": column},
        output.with_name(f"{output.name}.rows"),
        lambda one: terminal.note(f"{candidates.index(one) + 1} of {len(candidates)}: {one.name}"),
    )
    standings = Standings(results, rows, chosen, by_loss)
    output.write_text(standings.html(), "utf-8", "backslashreplace")
    shown = json.dumps(standings.as_json(), indent=1) if as_json else "\n".join(standings.text())
    print(terminal.harmless(shown))
    terminal.note(f"wrote {output}")
    if errors := standings.errors:
        terminal.note(f"{len(errors)} rows failed, and count as wrong; {errors[0]}")
    accuracy = standings.best.accuracy
    is_low = accuracy is not None and fail_under is not None and accuracy.value < fail_under
    if is_low:
        terminal.note(f"the best accuracy is below {fail_under}")
    if errors or is_low:
        raise typer.Exit(files.SOME_ROWS_FAILED)


def _example(examples: Examples, row: Row) -> Example | None:
    """Return None for a row that cannot be read. Its job reports why."""
    try:
        example = None if row.error else examples.of(row)
        return example if example and example.text is not None else None
    except RequestError:
        return None
