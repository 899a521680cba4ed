"""The thread that runs the engine, and the calls that any other thread may make."""

import atexit
import contextlib
import logging
import math
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future

from causeway.base.errors import CausewayError, first_line
from causeway.base.threads import start_with_stack
from causeway.engine.engine import Engine
from causeway.engine.sequence import Ending, Sequence
from causeway.runners.base import Restartable, Runner

logger = logging.getLogger("causeway")

_IDLE_SECONDS = 2.0  # that an idle thread waits for more work before it ends
_STACK = 64 * 2**20  # following a grammar recurses
_loops: weakref.WeakSet["Loop"] = weakref.WeakSet()


class Loop:
    """The thread exists only while there is work, so an idle engine can be collected or forked."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._closed = False
        self._restartable = runner if isinstance(runner, Restartable) else None
        self.observers: list[Callable[[], None]] = []  # called after listeners may have been
        self._reset()
        _loops.add(self)

    def _reset(self) -> None:
        self.engine = Engine(self._runner)
        self._step_began: float | None = None  # while a step runs
        self._changed = threading.Condition()
        self._arrived: deque[Sequence] = deque()
        self._cancelled: list[Sequence] = []
        self._chores: deque[tuple[Callable[[], None], Future[None]]] = deque()
        self._thread: threading.Thread | None = None

    @property
    def load(self) -> float:
        """The number of unfinished sequences, or infinity if the device is lost."""
        scheduler = self.engine.scheduler
        count = len(self._arrived) + len(scheduler.waiting) + len(scheduler.running)
        return math.inf if self.engine.fault else count

    def check_open(self) -> None:
        if self._closed:
            raise CausewayError("this model has been closed: load it again")

    def call(self, chore: Callable[[], None]) -> Future[None]:
        """Have the engine's thread run something between two steps."""
        future: Future[None] = Future()
        with self._changed:
            self.submit(())
            self._chores.append((chore, future))
        return future

    def submit(self, sequences: Iterable[Sequence]) -> None:
        with self._changed:
            self.check_open()
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="causeway-engine", daemon=True)
                start_with_stack(thread, _STACK)
                self._thread = thread
            self._arrived += sequences
            self._changed.notify()

    def cancel(self, sequences: Iterable[Sequence]) -> None:
        """End these before the next step. Those that have ended already are left as they are."""
        with self._changed:
            self._cancelled += [sequence for sequence in sequences if sequence.ending is None]

    def close(self) -> None:
        """Cancel everything, and wait for the step under way."""
        with self._changed:
            self._closed = True
            thread = self._thread
            self._changed.notify()
        if thread and thread is not threading.current_thread():
            thread.join()

    def trouble(self, patience: float) -> str | None:
        """Return why the engine cannot serve, if so. A step may take `patience` seconds."""
        with self._changed:
            if self._closed or (self._thread and not self._thread.is_alive()):
                return "the engine has stopped: restart the server"
        if self.engine.fault:
            return None if self._restartable else self.engine.fault  # see `_reload_replica`
        if error := self.engine.canary.error:
            return f"the model fails even on one token ({error}): restart the server"
        began = self._step_began
        if began is not None and time.monotonic() - began > patience:
            return f"the engine has been in one step for over {patience:g} seconds"
        return None

    def _run(self) -> None:
        while True:
            try:
                if not self._take_requests():
                    return
                self._step_began = time.monotonic()
                self.engine.step()
            except BaseException as error:
                self._replace_engine(error)
            self._step_began = None
            self.announce()
            self._reload_replica()

    def _reload_replica(self) -> None:
        """Load a replica again if it has died or cannot serve. New requests wait for that."""
        if self._closed or not self._restartable:
            return
        if not (self.engine.fault or self._restartable.has_ended):
            return
        self.engine.fault = "a replica died: try again"
        self.engine.end_all(Ending.ERROR, self.engine.fault)
        self.announce()
        logger.warning("a replica died, and is loaded again")
        try:
            self._runner.release()
            self._restartable.start()
            self.engine = Engine(self._runner)
        except Exception as error:
            self._restartable = None
            self.engine.fault = f"a replica died, and does not load again: {first_line(error)}"
            logger.error("%s", self.engine.fault)

    def _replace_engine(self, error: BaseException) -> None:
        """Replace the engine after a fault of its own, as its state cannot be trusted."""
        failed = self.engine
        failed.fault = f"the engine failed: {first_line(error)}"  # it stays, if no new one is made
        failed.end_all(Ending.ERROR, failed.fault)
        with contextlib.suppress(MemoryError):
            logger.error("the engine failed, and starts afresh", exc_info=error)
            self.engine = Engine(self._runner)

    def announce(self) -> None:
        for observer in self.observers:
            try:
                observer()
            except BaseException:
                logger.exception("an observer of the engine failed")

    def _take_requests(self) -> bool:
        """Wait until there is a step to run. False ends the thread."""
        while True:
            with self._changed:
                if not self.engine.busy and not self._changed.wait_for(
                    lambda: self._arrived or self._chores or self._closed, _IDLE_SECONDS
                ):
                    self._thread = None
                    return False
                arrived = len(self._arrived)
                cancelled = self._cancelled
                self._cancelled = []
                closed = self._closed
            self._reload_replica()
            while self._chores:
                chore, future = self._chores.popleft()
                try:
                    future.set_result(chore())
                except Exception as error:
                    future.set_exception(error)
            for _ in range(arrived):
                self.engine.add(self._arrived.popleft())
            for sequence in cancelled:
                self.engine.end(sequence, Ending.CANCELLED)
            if closed:
                self.engine.end_all(Ending.CANCELLED)
            self.announce()
            if closed or self.engine.busy:
                return not closed


@atexit.register
def _close_all() -> None:
    """Stop every engine: a thread that returns to a finalised interpreter aborts the process."""
    for loop in list(_loops):
        loop.close()


def _reset_all() -> None:
    """Reset every engine in a forked child, which has neither its thread nor its requests."""
    for loop in list(_loops):
        loop._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
