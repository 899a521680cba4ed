"""A runner in a process of its own, as each of several replicas is.

The scheduler stays with the server. Calls cross on one of `multiprocessing`'s connections, and
those that return nothing go with the next that does.
"""

import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from causeway.base.errors import DeviceLostError
from causeway.base.options import Options
from causeway.checkpoint.adapter import Adapter
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.checkpoint.folder import Folder
from causeway.runners.base import (
    Capacity,
    Chunk,
    Draft,
    LoadedWeights,
    Runner,
    SequenceParams,
    Step,
    TokenOutput,
)

# Not `multiprocessing.Process`, which would run the user's script again.
_COMMAND = [sys.executable, "-m", "causeway.runners.host"]


class _Child:
    """The process, as its parent sees it. One thread calls at a time."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [*_COMMAND, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,  # Ctrl-C is for the server, which first ends its requests
            )
        self.end = weakref.finalize(self, _end, self.process, self._connection)
        self.queued: list[tuple[Any, ...]] = []

    def call(self, *call: Any) -> Any:
        calls, self.queued = [*self.queued, call], []
        try:
            self._connection.send(calls)
            result = self._connection.recv()
        except (EOFError, OSError):
            result = DeviceLostError("")
        if isinstance(result, DeviceLostError):
            self.end()
            cause = str(result).partition(": restart")[0] or f"status {self.process.returncode}"
            raise DeviceLostError(f"the replica on {self._device} died ({cause}): try again")
        if isinstance(result, Exception):
            raise result
        return result


def _end(process: "subprocess.Popen[bytes]", connection: Connection) -> None:
    process.kill()
    process.wait()
    connection.close()


@dataclass(frozen=True)
class _Step:
    collect: Callable[[], list[TokenOutput]]


class _Proxy:
    """Stands for the child's runner, or for that runner's draft."""

    description = ""
    draft: Draft | None = None
    loaded_weights: LoadedWeights | None = None

    def __init__(self, child: _Child, name: str, capacity: Capacity) -> None:
        self._child, self._name = child, name
        self.capacity = capacity

    def _queue(self, method: str, *arguments: Any) -> None:
        self._child.queued.append(("forward", self._name, method, *arguments))

    def open(
        self, slot: int, params: SequenceParams, tokens: Sequence[int], blocks: Sequence[int]
    ) -> None:
        self._queue("open", slot, params, list(tokens), list(blocks))

    def restore(self, slot: int, snapshot: int, length: int) -> None:
        self._queue("restore", slot, snapshot, length)

    def close(self, slot: int) -> None:
        self._queue("close", slot)

    def attach(self, blocks: Sequence[int], pages: Sequence[int]) -> None:
        self._queue("attach", list(blocks), list(pages))

    def prepare_adapter(self, number: int, adapter: Adapter) -> Callable[[], None]:
        return lambda: self._child.call("add_adapter", number, adapter)

    def remove_adapter(self, number: int) -> None:
        self._child.call("forward", self._name, "remove_adapter", number)

    def launch(self, chunks: Sequence[Chunk]) -> Step:
        child = self._child
        number = child.call("launch", self._name, chunks)
        return _Step(lambda: child.call("collect", number))

    def release(self) -> None:
        self._child.end()


class ProcessRunner(_Proxy):
    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        self._checkpoint, self._options = checkpoint, options
        self._adapters: dict[int, tuple[Adapter, tempfile.TemporaryDirectory[str]]] = {}
        self.start()
        # The server has told its clients this context, so a restart must give the same.
        self._options = options.model_copy(update={"max_context": self.capacity.context})

    def start(self) -> None:
        """Load the model in a new process, with the adapters that the last one had."""
        child = _Child(self._options.device)
        try:
            loaded = child.call("load", self._checkpoint, self._options)
            for number, (adapter, _) in self._adapters.items():
                child.call("add_adapter", number, adapter)
        except BaseException:
            child.end()
            raise
        capacity, self.description, self.device, self.dtype, draft = loaded
        super().__init__(child, "model", capacity)

        def drafts() -> Runner | None:
            ready = child.call("draft_capacity")
            return _Proxy(child, "draft", ready) if ready else None

        self.draft = draft and Draft(drafts, *draft)

    @property
    def has_ended(self) -> bool:
        return self._child.process.poll() is not None

    def prepare_adapter(self, number: int, adapter: Adapter) -> Callable[[], None]:
        """Its files are copied for a restart, as training may write them again before then."""
        adapter.fetch()
        copy = tempfile.TemporaryDirectory()
        for file in adapter.folder.path.glob("adapter_*"):
            shutil.copy(file, copy.name)
        kept = replace(adapter, folder=Folder(adapter.folder.name, Path(copy.name)))

        def put_in() -> None:
            self._child.call("add_adapter", number, kept)
            self._adapters[number] = (kept, copy)

        return put_in

    def remove_adapter(self, number: int) -> None:
        self._adapters.pop(number, None)
        super().remove_adapter(number)
