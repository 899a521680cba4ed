"""transformers' own code, for whatever a handler asks that the engine does not do."""

import functools
import logging
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from causeway.compat.backing import Backing, State
from causeway.runners.transformers.apart import Apart
from causeway.runners.transformers.loading import load_config, without_weights

logger = logging.getLogger("causeway")


class NeedsTransformers(Exception):
    """Its message names what the engine lacks."""


class LazyCache:
    """Stands for a forward pass's KV cache, which transformers makes if it is ever given back."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self.make = functools.cache(make)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.make(), name)


class Fallback:
    """A second copy of the model, which is loaded when it is first needed."""

    def __init__(self, backing: Backing) -> None:
        self._backing = backing
        self._lock = threading.RLock()
        self._held: tuple[State, Apart] | None = None
        self._told: set[str] = set()
        self.has_taken_over = False  # the handler holds its layers, and may have changed them

    @functools.cached_property
    def empty(self) -> Any:
        """The model without weights, which shows what attributes it has."""
        state = self._backing.state
        config = load_config(state.checkpoint, state.options)
        return without_weights(state.checkpoint, config, state.options)

    def call(self, reason: str, method: str, /, *given: Any, **named: Any) -> Any:
        """Call a method of the model, by its dotted name. One such call runs at a time."""
        with self._lock, torch.no_grad():
            apart = self._load(reason)
            kernels = apart.loaded.kernels

            def moved(x: Any) -> Any:
                if isinstance(x, LazyCache):
                    return x.make()
                return x.to(kernels.device, kernels.dtype if x.is_floating_point() else None)

            given, named = tree_map_only((torch.Tensor, LazyCache), moved, (given, named))
            target = functools.reduce(getattr, method.split("."), apart.loaded.model)
            return target(*given, **named)

    def take_over(self, reason: str) -> Any:
        """Return the model with plain weights. It answers every later call."""
        with self._lock:
            if not self.has_taken_over:
                self._held, self.has_taken_over = None, True
                logger.warning("the handler uses %s, so transformers runs all its calls", reason)
            return self._load("").loaded.model

    def _load(self, reason: str) -> Apart:
        if not self.has_taken_over and reason not in self._told:
            self._told.add(reason)
            logger.warning("%s runs through transformers' own code, and is not batched", reason)
        state = self._backing.state
        if self._held is None or self._held[0] != state:
            self._held = None
            adapter = state.adapters[state.answering] if state.answering else None
            device = str(getattr(self._backing.current()[0].runner, "device", "cpu"))
            apart = Apart.load(state.checkpoint, state.options, device, adapter)
            apart.read() if self.has_taken_over else apart.pack()
            self._held = (state, apart)
        self._held[1].loaded.model.generation_config = self._backing.generation_config
        return self._held[1]
