"""`causeway batch`: a handler over every row of a file."""

import contextlib
import csv
import hashlib
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from causeway.base.errors import CausewayError
from causeway.base.options import on_every_gpu
from causeway.cli import files
from causeway.cli.flags import Given, Model, System, engine_flags, sampling_flags
from causeway.handlers import HANDLERS, handler_named
from causeway.handlers.base import Deployment, deployment_of, dialect_of
from causeway.handlers.labels import LabelDialect
from causeway.handlers.loading import folder_for_file, handler_loader, is_file
from causeway.handlers.payload import shared_parameters
from causeway.handlers.preset import Preset
from causeway.jobs.driver import Driver, Workers
from causeway.jobs.hosted import Host
from causeway.jobs.images import IMAGE_COLUMNS
from causeway.jobs.openai import OpenAITask
from causeway.jobs.payloads import Payloads
from causeway.jobs.rows import find_column
from causeway.jobs.tasks import HandlerTask, Task
from causeway.service.parameters import parse_parameters
from causeway.service.service import Service
from causeway.tasks.classification import PARAMETERS, check_labels

# The engine options, beside the precision, that could change the replies of a user's handler.py.
_SHAPING = (
    *("max_context", "chat_template", "tokenizer", "adapters", "base_model"),
    *("trust_remote_code", "override_generation_config"),
)


@engine_flags
@sampling_flags
@files.input_flags
def batch(
    model: Model,
    output: files.OutputPath = None,
    overwrite: files.Overwrite = False,
    ray: files.Ray = None,
    handler: Annotated[
        str | None, typer.Option(help=f"A handler.py, or one of: {', '.join(HANDLERS)}.")
    ] = None,
    chat: files.Chat = False,
    raw: files.Raw = False,
    system: System = None,
    template: files.Template = None,
    image_column: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Which holds each row's image, if not `image`."),
    ] = None,
    choices: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="Write the likeliest of these labels, and their chances."),
    ] = None,
    more: files.MoreParameters = "{}",
    *,
    input: Given,
    parameters: Given,
    options: Given,
) -> None:
    """Run a handler over a file. Run it again to finish a job that was interrupted."""
    shared = files.read_parameters(more) | parse_parameters(parameters).given()
    labels = None if choices is None else _labels(choices, handler, shared)
    prompt = files.read_template(template, input)
    if raw and (chat or system):
        raise CausewayError("--raw sends no chat: leave it out, or leave out --chat and --system")
    prefers_chat = bool(labels or prompt) and not (raw or chat or handler)
    own_file = handler if handler and is_file(handler) else None
    if own_file:
        handler_loader(own_file)
        if ray:
            raise CausewayError("a handler.py runs on this machine alone: leave out --ray")
    else:
        dialect = dialect_of(handler_named(handler or "standard"))
        preset = Preset.take({"system": system}, dialect.extras)
        shared = {
            **({} if labels else preset.parameters),
            **shared_parameters(shared, dialect.extras),
        }
        system = preset.system
    if handler == "likelihood":
        shared.setdefault("return_logits", False)  # they would be megabytes a row
    job = files.Files(input, output, overwrite, prompt.columns[0] if prompt else None)
    if prompt:
        prompt.bind(job.source)
    if job.source.is_openai and (handler or chat or system or labels):
        raise CausewayError(
            "OpenAI's batch format names its own routes and messages: "
            "leave out --handler and --chat, --system and --choices"
        )
    images = image_column and job.source.column_named([image_column], "--image-column")
    keeps = handler == "likelihood"
    payloads = Payloads(
        job.source, shared, chat, prompt, keeps_reference=keeps, image_column=images
    )

    def build(model: str, options: Mapping[str, Any]) -> Task:
        service = Service.load(model, options)
        if job.source.is_openai:
            return OpenAITask(service, shared)
        chosen = dialect(service, Preset(system))
        if labels or (not handler and service.head(shared.get("adapter_id"))):
            adapter = {"adapter_id": shared.get("adapter_id")}
            chosen = LabelDialect(service, Preset(system, adapter), labels)
        sees = "vision_config" in service.checkpoint.config and not images
        usual = find_column(job.source.columns, IMAGE_COLUMNS) if sees else None
        can_chat = service.prompter.template.exists and not service.head(shared.get("adapter_id"))
        is_chat = chat or (prefers_chat and can_chat)
        rows = replace(payloads, image_column=images or usual, chat=is_chat)
        return HandlerTask(Deployment(service, chosen), rows)

    settings = {"handler": handler or "standard", "chat": chat, "set of parameters": shared}
    settings |= {"system prompt": system, "template": template, "set of choices": labels}
    settings |= {"image column": images, "choice of --raw": prefers_chat}
    if own_file:
        settings["handler"] = hashlib.sha256(Path(own_file).read_bytes()).hexdigest()
        workers = _own(own_file, model, on_every_gpu(options) | {"system": system}, payloads)
    else:
        workers = files.workers(build, model, on_every_gpu(options), ray)
    files.exit_with(job.run(workers, settings))


def _labels(choices: str, handler: str | None, parameters: Mapping[str, Any]) -> list[str]:
    if stray := ["--handler"] * bool(handler) + sorted(parameters.keys() - set(PARAMETERS)):
        raise CausewayError(
            f"--choices scores its labels, and samples nothing: leave out {stray[0]}"
        )
    listed = next(csv.reader([choices], skipinitialspace=True), [])
    return check_labels([label.strip() for label in listed], "--choices")


def _own(file: str, model: str, settings: Mapping[str, Any], payloads: Payloads) -> Workers:
    """One of Causeway's handlers under another name still keeps the engine full."""
    with contextlib.redirect_stdout(sys.stderr):
        loaded = handler_loader(file)(model, settings)
    if deployment := deployment_of(loaded):
        if "return_logits" in deployment.dialect.extras.model_fields:
            payloads = replace(
                payloads,
                parameters={"return_logits": False, **payloads.parameters},
                keeps_reference=True,
            )
        return Driver(HandlerTask(deployment, payloads))
    precision = [str(settings.get(name, "")) for name in ("dtype", "quantize")]
    fingerprint = folder_for_file(model, settings).fingerprint() + "".join(precision)
    return Host(loaded, payloads, fingerprint, {name: settings.get(name) for name in _SHAPING})
