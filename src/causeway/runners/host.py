"""The process behind a `ProcessRunner`."""

import contextlib
import sys
from collections import deque
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

from causeway.base.errors import CausewayError, first_line
from causeway.base.options import Options
from causeway.checkpoint.adapter import Adapter
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.runners.base import Capacity, Chunk, Runner, Step, TokenOutput
from causeway.runners.choice import load_runner

_KEPT_STEPS = 4  # more than are ever in flight


class _Host:
    def __init__(self) -> None:
        self._runners: dict[str, Runner] = {}
        self._steps: deque[tuple[int, Step]] = deque(maxlen=_KEPT_STEPS)

    def load(self, checkpoint: Checkpoint, options: Options) -> tuple[Any, ...]:
        runner = self._runners["model"] = load_runner(checkpoint, options)
        draft = runner.draft and (runner.draft.relative_cost, runner.draft.shares_cache)
        dtype = getattr(runner, "dtype", None)
        return runner.capacity, runner.description, getattr(runner, "device", "cpu"), dtype, draft

    def draft_capacity(self) -> Capacity | None:
        if (draft := self._runners["model"].draft) and (runner := draft.runner()):
            self._runners["draft"] = runner
            return runner.capacity
        return None

    def forward(self, name: str, method: str, *arguments: Any) -> None:
        getattr(self._runners[name], method)(*arguments)

    def add_adapter(self, number: int, adapter: Adapter) -> None:
        self._runners["model"].prepare_adapter(number, adapter)()

    def launch(self, name: str, chunks: Sequence[Chunk]) -> int:
        number = self._steps[-1][0] + 1 if self._steps else 0
        self._steps.append((number, self._runners[name].launch(chunks)))
        return number

    def collect(self, number: int) -> list[TokenOutput]:
        return dict(self._steps)[number].collect()


def _serve(connection: Connection) -> None:
    host = _Host()
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has gone
        while True:
            *queued, (method, *arguments) = connection.recv()
            for name, *given in queued:  # a failure here cannot be put right, and ends the process
                getattr(host, name)(*given)
            try:
                result = getattr(host, method)(*arguments)
            except CausewayError as error:
                result = error
            except Exception as error:
                result = RuntimeError(first_line(error))
            connection.send(result)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
