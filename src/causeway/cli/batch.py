"""`causeway batch`: a handler over every row of a file."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from causeway.base import jsonio
from causeway.base.errors import CausewayError, must_be
from causeway.base.options import on_every_gpu
from causeway.cli import files
from causeway.cli.flags import Given, Model, engine_flags, sampling_flags
from causeway.handlers import HANDLERS, handler_named
from causeway.handlers.base import Deployment, dialect_of
from causeway.handlers.payload import shared_parameters
from causeway.jobs.openai import OpenAITask
from causeway.jobs.tasks import HandlerTask, Task
from causeway.service.service import Service


@engine_flags
@sampling_flags
def batch(
    model: Model,
    input: files.Input = None,
    output: files.OutputPath = None,
    column: files.Column = None,
    format: files.Format = None,
    encoding: files.Encoding = None,
    overwrite: files.Overwrite = False,
    ray: files.Ray = None,
    handler: Annotated[str | None, typer.Option(help=f"One of: {', '.join(HANDLERS)}.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send each text as a user's turn.")] = False,
    more: Annotated[
        str,
        typer.Option("--parameters", metavar="JSON", help="Any other parameters, as an object."),
    ] = "{}",
    *,
    parameters: Given,
    options: Given,
) -> None:
    """Run a handler over a file. Run it again to finish a job that was interrupted."""
    dialect = dialect_of(handler_named(handler or "standard"))
    others = jsonio.loads(more, "--parameters")
    if not isinstance(others, dict):
        raise must_be("--parameters", "a JSON object", others)
    shared = shared_parameters(others | parameters, dialect.extras)
    if handler == "likelihood":
        shared.setdefault("return_logits", False)  # they would be megabytes a row
    job = files.Files(input, output, column, format, encoding, overwrite)
    if job.source.is_openai and (handler or chat):
        raise CausewayError(
            "OpenAI's batch format names its own routes: leave out --handler and --chat"
        )

    def build(model: str, options: Mapping[str, Any]) -> Task:
        service = Service.load(model, options)
        if job.source.is_openai:
            return OpenAITask(service, shared)
        return HandlerTask(Deployment(service, dialect(service)), job.source, shared, chat)

    settings = {"handler": handler or "standard", "chat": chat, "set of parameters": shared}
    files.exit_with(job.run(files.workers(build, model, on_every_gpu(options), ray), settings))
