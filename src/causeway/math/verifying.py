"""Math-Verify, in a process that can be killed. Its own time limit needs the main thread."""

import contextlib
import functools
import json
import logging
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

logger = logging.getLogger("causeway")

_TIME_LIMIT = 3.0  # seconds for one comparison
_START_LIMIT = 120.0
_COMMAND = [sys.executable, str(Path(__file__).with_name("verifier.py"))]
_VERDICTS = {"True": True, "False": False}


class Verifier:
    def __init__(self) -> None:
        self._reset()
        self.equal = functools.lru_cache(maxsize=4096)(self._equal)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        self._cannot_start = False

    def _equal(self, a: str, b: str) -> bool | None:
        with self._lock:
            if self._process is None and not self._cannot_start:
                self._start()
            if self._cannot_start:
                return None
            said = self._ask([a, b], _TIME_LIMIT)
            if said is not None and said not in _VERDICTS:
                logger.warning("Math-Verify died (%s), so two answers count as unequal", said)
            return _VERDICTS.get(said or "")

    def _start(self) -> None:
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            _COMMAND, stdin=pipe, stdout=pipe, text=True, start_new_session=True
        )
        if (said := self._ask(["x+1", "1+x"], _START_LIMIT)) != "True":
            self._cannot_start = True
            logger.warning(
                "Math-Verify cannot start (%s), so answers are compared only as numbers and text: "
                "install the math extra again",
                said or "it took too long",
            )

    def _ask(self, pair: list[str], seconds: float) -> str | None:
        """A verdict, or why the process ended. None if it ran out of time."""
        process = self._process
        assert process is not None and process.stdin and process.stdout  # noqa: PT018
        deadline = time.monotonic() + seconds
        timer = threading.Timer(seconds, process.kill)
        timer.start()
        line = ""
        try:
            with contextlib.suppress(OSError):  # if it has ended already, its last line says why
                print(json.dumps(pair), file=process.stdin, flush=True)
            line = process.stdout.readline().strip()
        finally:
            is_late = time.monotonic() >= deadline
            timer.cancel()
            if line not in _VERDICTS or is_late:
                self._process = None
                process.kill()
                with contextlib.suppress(OSError):  # what was not written cannot be flushed
                    process.communicate()
        return None if is_late and not line else line or f"status {process.returncode}"
