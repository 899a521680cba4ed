"""Several engines behind the calls of one: a replica of the model on each GPU."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from itertools import groupby
from weakref import WeakKeyDictionary

from causeway.base.errors import CausewayError
from causeway.checkpoint.adapter import Adapter
from causeway.engine.loop import Loop
from causeway.engine.scheduler import Scheduler
from causeway.engine.sequence import Sequence
from causeway.runners.base import Runner


class Replicas:
    def __init__(self, runners: Iterable[Runner]) -> None:
        self._runners = list(runners)
        self.loops = [Loop(runner) for runner in self._runners]
        self._homes: WeakKeyDictionary[Sequence, Loop] = WeakKeyDictionary()

    @property
    def schedulers(self) -> list[Scheduler]:
        return [loop.engine.scheduler for loop in self.loops]

    def observe(self, observer: Callable[[], None]) -> None:
        """Call `observer` on an engine's thread after each step, and after each cancellation."""
        for loop in self.loops:
            loop.observers.append(observer)

    def announce(self) -> None:
        self.loops[0].announce()

    def check_open(self) -> None:
        self.loops[0].check_open()

    def submit(self, sequences: list[Sequence]) -> None:
        """Send each prompt to the least busy replica. Its samples go too, and share its blocks."""
        loads = {loop: loop.load for loop in self.loops}
        shares: dict[Loop, list[Sequence]] = {}
        for _, run in groupby(sequences, key=lambda sequence: sequence.tokens):
            samples = list(run)
            loop = min(loads, key=loads.__getitem__)
            loads[loop] += len(samples)
            shares.setdefault(loop, []).extend(samples)
        for loop, share in shares.items():
            self._homes.update(dict.fromkeys(share, loop))
            loop.submit(share)

    def add_adapter(self, number: int, adapter: Adapter) -> None:
        """Put an adapter into every replica, or into none."""
        added = []
        try:
            for loop in self.loops:
                loop.call(loop.engine.runner.prepare_adapter(number, adapter)).result()
                added.append(loop)
        except BaseException:
            for loop in added:
                loop.call(functools.partial(loop.engine.runner.remove_adapter, number))
            raise

    def remove_adapter(self, number: int) -> None:
        for loop in self.loops:
            with contextlib.suppress(CausewayError):  # it has been closed
                loop.call(functools.partial(loop.engine.runner.remove_adapter, number))

    def cancel(self, sequences: Iterable[Sequence]) -> None:
        for loop, share in groupby(sequences, key=self._homes.get):
            if loop:
                loop.cancel(share)

    def close(self) -> None:
        for loop in self.loops:
            loop.close()

    def release(self) -> None:
        """Close, and free the runners' memory."""
        self.close()
        runners, self._runners = self._runners, []
        for runner in runners:
            runner.release()

    def trouble(self, patience: float) -> str | None:
        return next(filter(None, (loop.trouble(patience) for loop in self.loops)), None)
