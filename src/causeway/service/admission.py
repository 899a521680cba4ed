"""Holding back large requests until there is memory for their replies."""

import threading
from collections import OrderedDict
from collections.abc import Callable

# A request under this share of the memory never waits. The engine's slots bound how many run.
_SMALL = 1 / 256


class Admission:
    """First come, first served. Any thread may call it, and none is blocked."""

    def __init__(self, memory: int) -> None:
        self._small = memory * _SMALL
        self._free = memory
        self._lock = threading.RLock()
        self._held: dict[Callable[[], None], int] = {}
        self._queued: OrderedDict[Callable[[], None], int] = OrderedDict()

    def enter(self, start: Callable[[], None], memory: int) -> None:
        """Call `start`: now, or on the thread of whichever request makes room."""
        if memory <= self._small:
            return start()
        with self._lock:
            self._queued[start] = memory
            self._start_those_that_fit()

    def leave(self, start: Callable[[], None]) -> None:
        """Free a request's memory. One that is still queued is started, so that it can end."""
        with self._lock:
            if self._queued.pop(start, None) is not None:
                start()
            self._free += self._held.pop(start, 0)
            self._start_those_that_fit()

    def _start_those_that_fit(self) -> None:
        while self._queued and next(iter(self._queued.values())) <= self._free:
            start, memory = self._queued.popitem(last=False)
            self._held[start] = memory
            self._free -= memory
            start()
