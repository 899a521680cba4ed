"""Building something on a thread of its own, while the engine goes on serving."""

import atexit
import logging
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Generic, TypeVar

logger = logging.getLogger("causeway")

T = TypeVar("T")
_HEAD_START = 2.0  # seconds, in which a new process gives its first reply every core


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
        self._stopping.wait(_HEAD_START)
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
