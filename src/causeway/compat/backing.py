"""The service behind a transformers-style model, which follows the changes made to that model."""

import gc
import threading
from dataclasses import dataclass, replace
from typing import Any

from causeway.base.options import Options
from causeway.checkpoint.adapter import Adapter
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.runners.base import LoadedWeights
from causeway.service.service import Service


@dataclass(frozen=True)
class State:
    checkpoint: Checkpoint  # of the base alone
    options: Options
    adapters: dict[str, Adapter]
    active: str | None = None
    enabled: bool = True
    merged: bool = False

    @property
    def answering(self) -> str | None:
        return self.active if self.enabled or self.merged else None

    def to_load(self) -> Checkpoint:
        """Adapters share the base, except that one which changes it is loaded by itself."""
        if self.answering and (adapter := self.adapters[self.answering]).changes_base:
            return replace(self.checkpoint, folder=adapter.folder, adapters={0: adapter})
        shared = {name: one for name, one in self.adapters.items() if not one.changes_base}
        return replace(
            self.checkpoint,
            adapters=dict(enumerate(shared.values(), 1)),
            adapter_numbers={name: number for number, name in enumerate(shared, 1)},
        )


class Backing:
    """Weights that are on the device stay there from one service to the next."""

    def __init__(self, state: State, config: Any) -> None:
        self.state = state
        self.config = config  # as transformers reads it
        self.generation_config: Any = None
        self._service: Service | None = None
        self._options = state.options  # that the weights were loaded with
        self._loaded_weights: list[LoadedWeights] = []
        self._loading = threading.Lock()

    def apply(self, state: State) -> None:
        """At once. If that fails, the model stays as it was."""
        self._service_for(state)
        self.state = state

    def current(self) -> tuple[Service, str | None]:
        """The service, and the `adapter_id` of its requests."""
        state = self.state
        service = self._service_for(state)
        return service, state.answering if state.answering in service.adapters else None

    def _service_for(self, state: State) -> Service:
        checkpoint = state.to_load()
        with self._loading:
            if not self._serves(checkpoint, state.options):
                self._retire()
                if state.options != self._options:  # another device or precision
                    self._loaded_weights.clear()
                self._options = state.options
                gc.collect()  # the old KV cache, whose memory the new one needs
                self._service = Service(checkpoint, state.options, self._loaded_weights)
                self._loaded_weights.clear()
            assert self._service is not None
            return self._service

    def _serves(self, checkpoint: Checkpoint, options: Options) -> bool:
        service = self._service
        return service is not None and (service.checkpoint, service.options) == (
            checkpoint,
            options,
        )

    def _retire(self) -> None:
        if self._service:
            self._service.engines.close()
            self._loaded_weights = list(self._service.loaded_weights)
            self._service = None
