"""The list of commands, and how a user's mistake is reported."""

import io
import logging
import os
import sys
from typing import NoReturn

import typer

from causeway.base.errors import CausewayError
from causeway.cli import batch, calibrate, chat, init, inspect, run, score, serve, solve, terminal

app = typer.Typer(
    help="Run a causal language model, fast.", add_completion=False, pretty_exceptions_enable=False
)
app.command()(run.run)
app.command()(chat.chat)
app.command()(inspect.inspect)
app.command()(init.init)
app.command()(serve.serve)
app.command()(batch.batch)
app.command()(score.score)
app.command()(solve.solve)
app.command()(calibrate.calibrate)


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
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="causeway", standalone_mode=False))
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
