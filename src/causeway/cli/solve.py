"""`causeway solve`: a math problem with its votes and confidence, or a file of them."""

from pathlib import Path
from typing import Annotated, Any

import typer

from causeway.base.errors import CausewayError
from causeway.cli import files, terminal
from causeway.cli.flags import Given, Model, engine_flags, flags, sampling_flags
from causeway.handlers.base import Deployment
from causeway.handlers.math import MathDialect, MathHandler
from causeway.handlers.payload import shared_parameters
from causeway.jobs.driver import Driver
from causeway.jobs.grading import ANSWER_COLUMNS, GradingTask
from causeway.jobs.job import Tally
from causeway.jobs.payloads import Payloads
from causeway.jobs.rows import find_column
from causeway.math.solving import Method
from causeway.service.service import Service

AnswerColumn = Annotated[
    str | None, typer.Option(metavar="NAME", help="Which column holds the known answers.")
]
method_flags = flags("method", Method, "Voting")


def _show(reply: dict[str, Any]) -> None:
    lines = [
        reply["answer"],
        "",
        f"answer      {reply['final_answer'] or 'none; try --force-answer'}",
    ]
    if votes := reply.get("votes"):
        lines.append("votes       " + ", ".join(f"{v['count']} for {v['answer']}" for v in votes))
    if reply["confidence"] is not None:
        lines.append(f"confidence  {reply['confidence']:.0%} ({reply['confidence_source']})")
    if reply.get("abstained"):
        lines.append("abstained   the confidence is below --min-confidence")
    print(terminal.harmless("\n".join(lines)))
    if "error" in reply:
        raise CausewayError(reply["error"])


def _show_accuracy(replies: list[dict[str, Any]], tally: Tally) -> None:
    """Every row counts, so that failures cannot raise the figure."""
    right = sum(reply["correct"] for reply in replies)
    line = f"accuracy {right / tally.rows:.1%}: {right} of {tally.rows}"
    if tally.errors:
        line += f"; {tally.errors} failed, and count as wrong"
    if unjudged := sum(not reply["is_judged"] for reply in replies):
        line += f"; {unjudged} got no verdict from Math-Verify (the math extra), and count as wrong"
    print(line)


@engine_flags
@sampling_flags
@method_flags
@files.input_flags
def solve(
    model: Model,
    problem: Annotated[str | None, typer.Argument(metavar="[PROBLEM]", help="In words.")] = None,
    output: files.OutputPath = None,
    overwrite: files.Overwrite = False,
    answer_column: AnswerColumn = None,
    calibration: Annotated[
        Path | None, typer.Option(metavar="FILE", help="What `calibrate` wrote.")
    ] = None,
    *,
    input: Given,
    method: Given,
    parameters: Given,
    options: Given,
) -> None:
    """Solve a math problem, or every problem in a file, with a vote and a confidence."""
    shared = shared_parameters(parameters | method, Method)
    if problem is not None:
        if any((input, output, overwrite, answer_column)):
            raise CausewayError("give a PROBLEM or --input FILE, but not both")
        return _show(MathHandler(model, calibration, **options)({"inputs": problem, **shared}))
    job = files.Files(
        input,
        output or Path(f"{Path(input.get('input', '')).stem}.solutions.jsonl"),
        overwrite,
    )
    answers = find_column(job.source.columns, ANSWER_COLUMNS)
    if answer_column:
        answers = job.source.column_named([answer_column], "--answer-column")
    payloads = Payloads(job.source, shared, reserved=answers)
    service = Service.load(model, options)
    dialect = MathDialect(service, calibration=calibration)
    task = GradingTask(Deployment(service, dialect), payloads, answers)
    settings = {
        "set of parameters": shared,
        "answer column": answers,
        "calibration": dialect.calibration,
    }
    tally = job.run(Driver(task), settings)
    if answers:
        _show_accuracy([reply for reply, _ in task.marked(job.output)], tally)
    files.exit_with(tally)
