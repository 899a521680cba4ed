"""Building something slowly, in CPU time that nothing else wants."""

import atexit
import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Generic, TypeVar

logger = logging.getLogger("causeway")

T = TypeVar("T")


class InBackground(Generic[T]):
    def __init__(self, build: Callable[[threading.Event], T]) -> None:
        """`build` raises CancelledError soon after its event is set."""
        self._build = build
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._result: T | None = None

    def result(self) -> T | None:
        """None until it is ready. The first call begins the work."""
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="causeway-draft", daemon=True)
            atexit.register(self._stop)
            self._thread.start()
        return self._result

    def _run(self) -> None:
        if sys.platform == "linux":  # where a thread has a priority of its own
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)
        try:
            self._result = self._build(self._stopping)
        except CancelledError:
            return
        except Exception as error:
            logger.warning("the int4 copy for drafting could not be made: %r", error)
        atexit.unregister(self._stop)

    def _stop(self) -> None:
        """A thread that comes back from C++ to a finalised interpreter would abort the process."""
        self._stopping.set()
        if self._thread:
            self._thread.join()
