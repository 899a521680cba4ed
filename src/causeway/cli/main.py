"""The list of commands, and how a user's mistake is reported."""

import importlib
import io
import logging
import os
import sys
from collections.abc import Iterable
from typing import NoReturn

import typer

from causeway.base.errors import CausewayError
from causeway.cli import terminal

# Each is a function in the module of the same name.
COMMANDS = (
    "run",
    "chat",
    "inspect",
    "eval",
    "compare",
    "init",
    "serve",
    "batch",
    "score",
    "solve",
    "calibrate",
)


def make_app(names: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.callback(help="Run a causal language model, fast.")(lambda: None)
    for name in names:
        app.command()(getattr(importlib.import_module(f"causeway.cli.{name}"), name))
    return app


def _fail(message: str, status: int = 1) -> NoReturn:
    terminal.note(f"error: {message}")
    sys.exit(status)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may not have every character
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("causeway")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    arguments = sys.argv[1:] or ["--help"]
    app = make_app(arguments[:1] if arguments[0] in COMMANDS else COMMANDS)  # imports no other
    try:
        sys.exit(app(arguments, prog_name="causeway", standalone_mode=False))
    except CausewayError as error:
        _fail(str(error))
    except BrokenPipeError:  # the reader has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    except Exception as error:
        # A mistake in the flags. Its class is click's or typer's, depending on typer's version.
        if not hasattr(error, "format_message"):
            raise
        _fail(f"{error.format_message()} See --help.", 2)
