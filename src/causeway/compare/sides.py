"""Starting one side's process, and keeping what it has answered if it hangs or dies."""

import contextlib
import itertools
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from causeway.base.errors import CausewayError
from causeway.compare.results import Answer, Assignment, Side

_POLL = 0.02  # seconds
_EXIT = 1.0  # seconds for a handler's own clean-up, which a thread that it left would hold up


class _Stopped(Exception):
    """The side reports nothing more."""


def _reports(folder: Path, process: "subprocess.Popen[bytes]", timeout: float) -> Iterator[object]:
    for number in itertools.count():
        file, deadline = folder / str(number), time.monotonic() + timeout
        while (status := process.poll()) is None and not file.exists():
            if time.monotonic() > deadline:
                raise _Stopped(f"it was silent for {timeout:g} s: mend it, or raise --timeout")
            time.sleep(_POLL)
        if not file.exists():
            raise _Stopped(f"its process ended with status {status}")
        yield pickle.loads(file.read_bytes())
        file.unlink()


def run_side(
    name: str, assignment: Assignment, timeout: float, answered: Callable[[], object]
) -> Side:
    start_seconds, answers = None, []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "assignment").write_bytes(pickle.dumps((assignment, time.time())))
        command = [sys.executable, "-B", "-m", "causeway.compare.worker", folder]
        # What a handler prints is no part of the report.
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=2) as process:
            try:
                for report in _reports(Path(folder), process, timeout):
                    match report:
                        case float():
                            start_seconds = report
                        case Answer():
                            answers.append(report)
                            answered()
                        case str():
                            raise CausewayError(f"{name} failed: {report}")
                        case Side():
                            with contextlib.suppress(subprocess.TimeoutExpired):
                                process.wait(_EXIT)
                            return report
            except _Stopped as stopped:
                cause = str(stopped)
            finally:
                process.kill()
    if start_seconds is None:
        raise CausewayError(f"{name} failed: {cause}")
    errors = [cause] + ["not run, as the side had stopped"] * len(assignment.payloads)
    answers += (Answer(None, error, 0.0, []) for error in errors)
    return Side(answers[: len(assignment.payloads)], {}, start_seconds, 0, 0, None, cause)
