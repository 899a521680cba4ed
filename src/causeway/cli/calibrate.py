"""`causeway calibrate`: fit a model's confidence on problems with known answers."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from causeway.base.errors import CausewayError
from causeway.cli import files
from causeway.cli.flags import Given, Model, engine_flags, sampling_flags
from causeway.cli.solve import AnswerColumn, method_flags
from causeway.handlers.base import Deployment
from causeway.handlers.math import MathDialect
from causeway.handlers.payload import shared_parameters
from causeway.jobs.driver import Driver
from causeway.jobs.grading import ANSWER_COLUMNS, GradingTask
from causeway.jobs.journal import is_begun, refusal
from causeway.jobs.payloads import Payloads
from causeway.math import report
from causeway.math.calibration import FILE_NAME, FORMAT, Calibration
from causeway.math.solving import Method
from causeway.service.service import Service

_FEWEST_PROBLEMS = 50
_FEWEST_OF_A_KIND = 3  # right and wrong answers, in each half


def _check_enough(count: int, *halves: list[bool]) -> None:
    if count < _FEWEST_PROBLEMS:
        raise CausewayError(
            f"{count} problems are too few to calibrate on: give at least {_FEWEST_PROBLEMS}"
        )
    if any(min(sum(half), len(half) - sum(half)) < _FEWEST_OF_A_KIND for half in halves):
        raise CausewayError(
            f"the model got {sum(map(sum, halves))} of {count} problems right, and a fit needs "
            "some right and some wrong: give more, or a better mix, or try --force-answer"
        )


@engine_flags
@sampling_flags
@method_flags
@files.input_flags
def calibrate(
    model: Model,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help=f"Default: {FILE_NAME} in the model's folder, or here."),
    ] = None,
    overwrite: files.Overwrite = False,
    answer_column: AnswerColumn = None,
    *,
    input: Given,
    method: Given,
    parameters: Given,
    options: Given,
) -> None:
    """Solve problems with known answers, and learn how likely the model is to be right."""
    shared = shared_parameters(parameters | method, Method)
    output = output or Path(model if Path(model).is_dir() else ".") / FILE_NAME
    page = output.with_name(f"{output.stem}.html")
    for path in (output, page):
        if path.exists() and not overwrite and FORMAT.encode() not in path.read_bytes()[:200]:
            raise refusal(path, "exists, and is not a calibration's")
    solutions = output.with_name(f"{output.stem}.solutions.jsonl")
    if output.exists() and not overwrite and not is_begun(solutions):
        raise refusal(
            output, f"exists, and there is no {solutions.name} to show that it is this job's"
        )
    job = files.Files(input, solutions, overwrite)
    answers = job.source.column_named(
        [answer_column] if answer_column else ANSWER_COLUMNS, "--answer-column"
    )
    _check_enough(job.source.count)
    job.source.holds_payloads = False  # a fit is for one set of parameters, not for each row's own
    payloads = Payloads(job.source, shared, reserved=answers)

    service = Service.load(model, options)
    dialect = MathDialect(service, calibration=False)
    task = GradingTask(Deployment(service, dialect), payloads, answers)
    tally = job.run(Driver(task), {"set of parameters": shared, "answer column": answers})
    marked = list(task.marked(job.output))
    fitting, held_out = (
        [reply for reply, held in marked if held is side] for side in (False, True)
    )
    fitting_marks, held_out_marks = (
        [reply["correct"] for reply in half] for half in (fitting, held_out)
    )
    _check_enough(len(marked), fitting_marks, held_out_marks)

    settings = dialect.settings(dialect.parse({"inputs": "?", **shared}))
    fit = Calibration.fit(fitting, fitting_marks, service.fingerprint, settings)
    right = np.array(held_out_marks, float)
    judged = report.judge(fit, float(np.mean(fitting_marks)), held_out, right)
    output.write_text(fit.to_json())
    page.write_text(report.render(service.public_name, fit, len(fitting), right, judged), "utf-8")
    print(f"On {len(right)} held-out problems, accuracy is {right.mean():.1%}.")
    for signal in judged:
        print(
            f"{signal.name:<26}" + ", ".join(f"{k} {v[0]:.3f}" for k, v in signal.metrics.items())
        )
    print(f"Wrote {output} and {page}")
    files.exit_with(tally)
