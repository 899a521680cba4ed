"""`causeway run`: one prompt, or one payload through a handler."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from causeway.base import jsonio
from causeway.base.errors import CausewayError
from causeway.cli import terminal
from causeway.cli.flags import Given, Model, System, engine_flags, sampling_flags
from causeway.handlers import HANDLERS
from causeway.handlers.loading import call, handler_loader
from causeway.handlers.preset import Preset
from causeway.service.parameters import parse_parameters
from causeway.service.request import Request
from causeway.service.service import Service
from causeway.text.messages import Image, Parts
from causeway.text.prompts import Chat


@engine_flags
@sampling_flags
def run(
    model: Model,
    prompt: Annotated[str | None, typer.Argument(metavar="[PROMPT]", help="What to say.")] = None,
    handler: Annotated[
        str | None,
        typer.Option(help=f"Print the reply of a handler.py, or of: {', '.join(HANDLERS)}."),
    ] = None,
    payload: Annotated[
        str | None, typer.Option(metavar="FILE", help="A JSON payload; - reads standard input.")
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt, without the chat template.")
    ] = False,
    system: System = None,
    image: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Show it this image. Repeatable.")
    ] = None,
    *,
    parameters: Given,
    options: Given,
) -> None:
    """Stream the reply to a prompt, or print a handler's reply to a payload."""
    if (prompt is None) == (payload is None):
        raise CausewayError("give a prompt or --payload FILE, but not both")
    checked = parse_parameters(parameters)
    if raw and (handler or payload or system):
        raise CausewayError(
            "--raw is for a prompt without a handler or --system: leave one of them out"
        )
    if image and (handler or payload):
        raise CausewayError("--image is for a prompt without a handler: put it in the payload")
    if prompt is not None and handler is None:
        prompt = Parts.of([*(Image(one, str(one)) for one in image), prompt]) if image else prompt
        service = Service.load(model, options)
        asked = Chat.of_text(prompt) if service.prompter.template.exists and not raw else prompt
        request = Request((Preset(system).instruct(asked),), checked)
        terminal.note(terminal.speed(terminal.stream(service.prepare(request))))
        return
    body = {"inputs": prompt} if payload is None else _read_payload(payload)
    if parameters and isinstance(body, dict) and isinstance(body.get("parameters") or {}, dict):
        body["parameters"] = (body.get("parameters") or {}) | checked.given()
    with contextlib.redirect_stdout(sys.stderr):  # what a user's file prints is not its reply
        loaded = handler_loader(handler or "standard")(model, options | {"system": system})
        reply = call(loaded, body)
    sys.stdout.buffer.write(jsonio.dumps(reply) + b"\n")


def _read_payload(name: str) -> Any:
    if name == "-":
        return jsonio.loads(sys.stdin.buffer.read(), "standard input")
    return jsonio.loads(Path(name).read_bytes(), name)
