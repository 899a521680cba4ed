"""The adapters that requests may name. One can be replaced while requests still use it."""

import itertools
import threading
import weakref
from dataclasses import dataclass, replace
from typing import Any

from causeway.base.errors import LoadError, must_be
from causeway.checkpoint.adapter import Adapter
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.checkpoint.heads import Head
from causeway.engine.replicas import Replicas

_LONGEST_NAME = 200


@dataclass(eq=False)
class Version:
    """An adapter's weights as they were loaded once, or else the base's.

    No number is used twice, so no cached prefix passes from one version to another.
    """

    number: int
    adapter: Adapter | None
    head: Head | None
    tower: Any = None  # a vision tower with the adapter in it, if it changes that

    @classmethod
    def read(cls, checkpoint: Checkpoint, number: int) -> "Version":
        return cls(number, checkpoint.adapters.get(number), Head.read(checkpoint, number))

    @property
    def changes_towers(self) -> bool:
        return bool(self.adapter and self.adapter.changes_towers)


class Versions:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._usual = Version.read(checkpoint, 0)
        self._named = {
            k: Version.read(checkpoint, n) for k, n in checkpoint.adapter_numbers.items()
        }
        self._numbers = itertools.count(len(self._named) + 1)
        self._changing = threading.Lock()
        self.any_named = bool(self._named)  # even if none is left

    @property
    def names(self) -> list[str]:
        return list(self._named)

    def find(self, name: str | None) -> Version:
        named = self._named
        if name and name not in named:
            allowed = f"one of {', '.join(named)}" if named else "unset, as none is loaded"
            raise must_be("adapter_id", allowed, name)
        return named[name] if name else self._usual

    def read(self, name: str, adapter: Adapter) -> Version:
        if not (isinstance(name, str) and 0 < len(name) <= _LONGEST_NAME and name.isprintable()):
            raise must_be("an adapter's name", f"1 to {_LONGEST_NAME} printable characters", name)
        if self._usual.adapter and self._usual.adapter.changes_base:
            raise LoadError(
                f"{self._checkpoint.folder.name} changes its base, so no adapter can share that: "
                "load the base as the model"
            )
        number = next(self._numbers)
        return Version.read(replace(self._checkpoint, adapters={number: adapter}), number)

    def set(self, name: str, version: Version | None, engines: Replicas) -> None:
        """The name's earlier version leaves the engines once no request holds it any more."""
        with self._changing:
            named = dict(self._named)
            if earlier := named.get(name):
                weakref.finalize(earlier, engines.remove_adapter, earlier.number).atexit = False
            if version:
                named[name] = version
            elif not named.pop(name, None):
                raise must_be("the adapter", f"one of those loaded ({', '.join(named)})", name)
            self._named, self.any_named = named, True
