"""`causeway init`: make a model's folder ready for Inference Endpoints."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from causeway.base import jsonio
from causeway.base.errors import CausewayError
from causeway.cli import terminal
from causeway.deploy.files import endpoint_files, write_files
from causeway.handlers import HANDLERS
from causeway.handlers.loading import handler_loader

_SHORT = {"max_new_tokens": 24}
_TRIAL = {"inputs": "The three longest rivers are", "parameters": _SHORT}
_TRIALS = {
    "math": {"inputs": "What is 2 + 3?", "parameters": _SHORT},
    "likelihood": {"inputs": "Hello there", "parameters": {"return_logits": False}},
}


def init(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="The model's repository.")],
    handler: Annotated[str, typer.Option(help=f"One of: {', '.join(HANDLERS)}.")] = "standard",
    model: Annotated[
        str | None, typer.Option(help="Try the handler on this model, not on the folder's.")
    ] = None,
    wheel: Annotated[
        bool, typer.Option("--wheel", help="Add a wheel, even if a git URL is known.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace handler.py and requirements.txt.")
    ] = False,
) -> None:
    """Write handler.py and requirements.txt, and put a payload through them."""
    files = endpoint_files(handler, wheel)
    write_files(folder, files, overwrite)
    terminal.note(f"wrote {', '.join(files)} in {folder}")
    if model is None and not any(folder.glob("*config.json")):
        raise CausewayError(
            f"{folder} has no model to try them on: put one there and run this again, "
            "or name one with --model"
        )
    payload = _TRIALS.get(handler, _TRIAL)
    sys.dont_write_bytecode = True  # the folder is about to be uploaded
    loaded = handler_loader(str(folder / "handler.py"))(model or str(folder), {})
    terminal.note(f"its reply to {jsonio.dumps(payload).decode()}:")
    sys.stdout.buffer.write(jsonio.dumps(loaded(payload)) + b"\n")
