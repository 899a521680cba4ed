"""`causeway init`: make a model's folder ready for Inference Endpoints."""

import shutil
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from causeway.base import jsonio
from causeway.base.errors import CausewayError
from causeway.cli import terminal
from causeway.cli.flags import Given, System, sampling_flags
from causeway.deploy.files import requirement_files, set_aside, write_file
from causeway.deploy.handler_file import handler_source
from causeway.deploy.model_files import model_files
from causeway.deploy.trial import try_handler
from causeway.handlers import HANDLERS
from causeway.service.parameters import parse_parameters

_SHORT = {"max_new_tokens": 24}
_TRIAL = {"inputs": "The three longest rivers are", "parameters": _SHORT}
_TRIALS: dict[str | None, Any] = {
    "math": {"inputs": "What is 2 + 3?", "parameters": _SHORT},
    "likelihood": {"inputs": "Hello there", "parameters": {"return_logits": False}},
}


@sampling_flags
def init(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="The model's repository.")],
    handler: Annotated[
        str | None,
        typer.Option(
            help=f"One of: {', '.join(HANDLERS)}. Default: the folder's own, or standard."
        ),
    ] = None,
    model: Annotated[str | None, typer.Option(help="The model, if the folder holds none.")] = None,
    system: System = None,
    payload: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A JSON payload to try the handler on.")
    ] = None,
    wheel: Annotated[
        bool, typer.Option("--wheel", help="Add a wheel, even if a git URL is known.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Set aside handler.py and requirements.txt.")
    ] = False,
    *,
    parameters: Given,
) -> None:
    """Write or keep handler.py, put a payload through it, and add Causeway to requirements.txt."""
    settings = ({"system": system} if system else {}) | dict(
        sorted(parse_parameters(parameters).given().items())
    )
    body = (
        jsonio.loads(payload.read_bytes(), str(payload))
        if payload
        else _TRIALS.get(handler, _TRIAL)
    )
    has_model = any(folder.glob("*config.json"))
    on_hub = model if model and not has_model and not Path(model).exists() else None
    source = handler_source(handler or "standard", on_hub, settings).encode()
    file = folder / "handler.py"
    requirements = folder / "requirements.txt"
    is_other = file.exists() and file.read_bytes() != source
    keeps = is_other and not overwrite
    if keeps and (handler or settings):
        raise CausewayError(
            f"{folder} has another handler.py: leave out --handler and the settings to keep it, "
            "or give --overwrite to set it aside"
        )
    if not (has_model or model or keeps):
        raise CausewayError(
            f"{folder} has no model to try them on: put one there, or name one with --model"
        )
    for path in [file] * is_other + [requirements] if overwrite else ():
        if path.exists():
            terminal.note(f"moved {path.name} to {set_aside(path).name}")
    if model and not has_model and not on_hub and not keeps:
        _copy_model(Path(model), folder)
        model = None
    if not keeps:
        write_file(file, source)
    terminal.note(
        f"{'kept' if keeps else 'wrote'} {file}; its reply to {jsonio.dumps(body).decode()}:"
    )

    trial = try_handler(folder, str(folder) if on_hub and not keeps else model or str(folder), body)
    sys.stdout.buffer.write(jsonio.dumps(trial.reply) + b"\n")
    sys.stdout.flush()
    existing = requirements.read_bytes() if requirements.exists() else b""
    files = requirement_files(existing, trial.extras, trial.packages, wheel)
    for name, content in files.items():
        write_file(folder / name, content)
    extras = f"the extras {' and '.join(trial.extras)}" if trial.extras else "no extras"
    terminal.note(f"wrote {', '.join(files)} in {folder}; the trial used {extras}")
    for warning in trial.warnings:
        terminal.note(f"warning: {warning}")


def _copy_model(model: Path, folder: Path) -> None:
    """An endpoint has only what is in its repository."""
    if not any(model.glob("*config.json")):
        raise CausewayError(f"{model} has no config.json: give --model a folder that holds a model")
    needed = model_files(model)
    tops = {path.relative_to(model).parts[0] for path in needed}
    others = sorted(path.name for path in model.iterdir() if path.name not in tops)
    terminal.note(
        f"copying {model} into {folder}" + f", without {', '.join(others)}" * bool(others)
    )
    for path in needed:
        if not (copy := folder / path.relative_to(model)).exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
