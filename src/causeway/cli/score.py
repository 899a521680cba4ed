"""`causeway score`: how surprising a text is, token by token, or each row of a file."""

import bisect
import math
from collections.abc import Mapping
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from causeway.base.errors import CausewayError
from causeway.base.validation import validate
from causeway.cli import files, terminal
from causeway.cli.flags import Given, Model, engine_flags, flags
from causeway.handlers.base import Deployment
from causeway.handlers.score import ScoreDialect
from causeway.jobs.payloads import Payloads
from causeway.jobs.references import PROMPT_COLUMNS, TRAINING_COLUMNS, ReferenceTask
from causeway.jobs.rows import find_column
from causeway.jobs.tasks import HandlerTask, Task
from causeway.llm import LLM
from causeway.service.service import Service
from causeway.tasks.scoring import Score, Scoring

_BITS = (1, 3, 6, 10)  # of surprise, between one shade and the next
_SHADES = ("#ffffff", "#fff3bf", "#ffd8a8", "#ffa8a8", "#ff6b6b")


def coloured(text: str, scored: Score) -> Text:
    shown = Text()
    at = 0
    for token in scored.tokens:
        shade = _SHADES[bisect.bisect(_BITS, -(token.logprob or 0) / math.log(2))]
        end = max(at, token.end or 0)
        shown.append(
            terminal.harmless(text[at:end]), "" if token.logprob is None else f"black on {shade}"
        )
        at = end
    return shown.append(terminal.harmless(text[at:]))


def _show(text: str, scored: Score) -> None:
    console = Console(soft_wrap=True)
    console.print(coloured(text, scored))
    if console.is_terminal:
        labels = [f" <{bits} " for bits in _BITS] + [" more "]
        key = (
            Text(label, f"black on {shade}") for label, shade in zip(labels, _SHADES, strict=True)
        )
        console.print(Text.assemble(*key, " bits of surprise"))
    if scored.perplexity is None or scored.bits_per_byte is None:
        raise CausewayError("a first token has nothing before it to be scored on: give more text")
    print(
        f"{len(scored.logprobs)} tokens scored: log-probability {scored.logprob:.2f}, "
        f"perplexity {scored.perplexity:.2f}, {scored.bits_per_byte:.3f} bits a byte"
    )


@engine_flags
@flags("scoring", Scoring, "Scoring")
@files.input_flags
def score(
    model: Model,
    text: Annotated[str | None, typer.Argument(metavar="[TEXT]", help="What to score.")] = None,
    output: files.OutputPath = None,
    overwrite: files.Overwrite = False,
    ray: files.Ray = None,
    context_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which holds each text's context.")
    ] = None,
    tokens: Annotated[bool, typer.Option("--tokens", help="Write each token's score too.")] = False,
    *,
    input: Given,
    scoring: Given,
    options: Given,
) -> None:
    """Colour a text by how much each token surprises the model, or score every row of a file."""
    shared = validate(Scoring, scoring, "parameter").model_dump(exclude_unset=True)
    detailed = tokens or bool(shared.get("top_n_tokens"))
    if text is not None:
        if any((input, output, overwrite, ray, context_column, detailed)):
            raise CausewayError(
                "a TEXT is shown in colour: for the other flags, use --input instead"
            )
        return _show(text, LLM(model, **options).score(text, **shared))
    job = files.Files(input, output, overwrite, also=PROMPT_COLUMNS)
    context = (
        job.source.column_named([context_column], "--context-column") if context_column else None
    )

    source = job.source
    is_plain = (
        context or source.is_column_given or "context" in shared or "inputs" in source.columns
    )
    reference = None if is_plain else find_column(source.columns, TRAINING_COLUMNS)
    is_training = bool(reference or (source.has_conversations and not is_plain))
    payloads = Payloads(source, shared, context_column=context, reserved=reference)

    def build(model: str, options: Mapping[str, Any]) -> Task:
        service = Service.load(model, options)
        deployment = Deployment(service, ScoreDialect(service))
        without = () if detailed else ["tokens"]
        return (ReferenceTask if is_training else HandlerTask)(deployment, payloads, without)

    settings = {
        "handler": "score",
        "context column": context,
        "reference column": reference,
        "tokens": detailed,
        "set of parameters": shared,
    }
    files.exit_with(job.run(files.workers(build, model, options, ray), settings))
