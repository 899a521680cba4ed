"""What a transformers model's layers remember of each sequence: pages of keys, and states.

A layer is known by the order in which the model calls it, and its memory is made on its first call.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from causeway.base.errors import UnsupportedError
from causeway.runners.base import BLOCK, Capacity, Chunk, SequenceParams
from causeway.runners.gpu.operations import Operations
from causeway.runners.states import StatePositions, StateUse
from causeway.runners.torch import recurrence
from causeway.runners.torch.attention import Scoring
from causeway.runners.torch.layout import Layout
from causeway.runners.torch.recurrence import Convolution, DeltaRule

# Those of the pass that this thread is in. Some models hand no arguments down to their layers.
RUNNING: ContextVar["Layers | None"] = ContextVar("layers", default=None)

# RMS norm of (x, weight, what is added to the weight, epsilon).
Normalize = Callable[[Tensor, Tensor, float, float], Tensor]


@dataclass(frozen=True)
class Layer:
    run: Callable[..., Any]
    device: torch.device
    block_bytes: int = 0
    state_bytes: int = 0
    copy_state: Callable[[int, int], Any] | None = None  # from one cell to another
    cache: Any = None  # for a later layer that shares it


class Layers:
    """Tensors here are [rows, heads, size], with a row for each token of the step."""

    layout: Layout
    normalize: Normalize | None = None  # where it beats the model's own code

    def __init__(self, capacity: Capacity, run: Operations) -> None:
        self.capacity = capacity
        self.positions = StatePositions(capacity.sequences)
        self._run = run
        self._layers: list[Layer] = []
        self._called = 0
        self._is_complete = False
        self._stored: list[tuple[Tensor, Layer]] = []  # the keys of this pass
        self.attended = 0
        self.shapes: set[tuple[int, int, int, int]] = set()  # heads, key heads, their two sizes

    def open(
        self, slot: int, params: SequenceParams, tokens: Sequence[int], blocks: Sequence[int]
    ) -> None:
        """Nothing is kept here that `Slots` has."""

    def restore(self, slot: int, snapshot: int, length: int) -> None:
        cell = self.positions.restore(slot, snapshot, length)
        for layer in self._layers:
            if layer.copy_state:
                layer.copy_state(cell, slot)

    def begin(self, chunks: Sequence[Chunk], states: Sequence[StateUse], layout: Layout) -> None:
        self.layout = layout
        self._called = self.attended = 0
        self._stored = []

    def end(self) -> None:
        if not self._called or self._called != len(self._layers):
            raise UnsupportedError("it keeps what it remembers to itself")
        self._is_complete = True
        self._stored = []

    @property
    def state_bytes(self) -> int:
        return sum(layer.state_bytes for layer in self._layers)

    def block_bytes(self) -> dict[torch.device, int]:
        sizes: Counter[torch.device] = Counter()
        for layer in self._layers:
            sizes[layer.device] += layer.block_bytes
        return dict(sizes)

    def _next(self, make: Callable[[], Layer]) -> Layer:
        if self._called == len(self._layers):
            if self._is_complete:
                raise UnsupportedError("the layers that it runs depend on the text")
            self._layers.append(make())
        self._called += 1
        return self._layers[self._called - 1]

    def attend(self, qkv: list[Tensor], given_keys: Tensor, scoring: Callable[[], Scoring]) -> Any:
        """A layer that is given the very keys of an earlier one shares that layer's cache."""
        query, key, value = qkv

        def make() -> Layer:
            self.shapes.add((query.shape[1], *key.shape[1:], value.shape[2]))  # type: ignore[arg-type]
            owner = next((layer for keys, layer in self._stored if keys is given_keys), None)
            return self._attention(query, key, value, scoring(), owner and owner.cache)

        layer = self._next(make)
        self.attended += 1
        if not self._is_complete:
            self._stored.append((given_keys, layer))
        return layer.run(query, key, value)

    def convolve(self, x: Tensor, settings: Callable[[], Convolution]) -> Any:
        """x and the result are [rows, channels]."""
        return self._next(lambda: self._convolution(settings())).run(x)

    def delta_rule(self, inputs: list[Tensor], corrects: bool) -> Any:
        """`inputs` are queries, keys, values, beta and the log of the decay."""
        return self._next(lambda: self._delta_rule(inputs, corrects)).run(inputs)

    def scan(self, advance: recurrence.Advance, shape: torch.Size, device: torch.device) -> Any:
        """Run any other recurrence, whose state has this shape."""

        def walk(states: Tensor, advance: recurrence.Advance) -> Tensor:
            return recurrence.walk(states, self.layout, advance)

        return self._next(lambda: self._recurrent(walk, shape, device)).run(advance)

    def remember(self, x: Tensor, places: Tensor) -> Any:
        """Store a row for each token, and return the rows at some places of the cache."""

        def make() -> Layer:
            pool = self._pool(x)

            def run(x: Tensor, places: Tensor) -> Tensor:
                pool[self.layout.places.to(x.device)] = x
                return pool[places.to(x.device)]

            return Layer(run, x.device, pool[:BLOCK].nbytes)

        return self._next(make).run(x, places)

    def _pool(self, x: Tensor) -> Tensor:
        return x.new_empty(self.capacity.blocks * BLOCK, *x.shape[1:])

    def _attention(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, shared: Any
    ) -> Layer:
        pools = shared or (self._pool(key), self._pool(value))

        def run(query: Tensor, *stored: Tensor) -> Tensor:
            for pool, new in zip(pools, () if shared else stored, strict=False):
                pool.index_copy_(0, self.layout.places.to(new.device), new)
            return self._run.attention(query.contiguous(), *pools, self.layout, scoring)

        size = 0 if shared else sum(pool[:BLOCK].nbytes for pool in pools)
        return Layer(run, key.device, size, cache=pools)

    def _recurrent(self, run: Callable[..., Tensor], shape: Any, device: torch.device) -> Layer:
        cells = self.capacity.sequences + self.capacity.snapshots
        states = torch.empty(cells, *shape, dtype=torch.float32, device=device)
        return Layer(
            lambda x: run(states, x),
            device,
            state_bytes=states[0].nbytes,
            copy_state=lambda source, target: states[target].copy_(states[source]),
        )

    def _convolution(self, settings: Convolution) -> Layer:
        def run(states: Tensor, x: Tensor) -> Tensor:
            return self._run.convolve(x.contiguous(), settings, states, self.layout)

        taps, channels = settings.weight.shape
        return self._recurrent(run, (taps - 1, channels), settings.weight.device)

    def _delta_rule(self, inputs: list[Tensor], corrects: bool) -> Layer:
        _, key, value, _, _ = inputs
        settings = DeltaRule(key.shape[1], corrects)

        def run(states: Tensor, inputs: list[Tensor]) -> Tensor:
            flat = [one.flatten(1) for one in inputs]
            x, gates = torch.cat(flat[:3], 1), torch.cat(flat[3:], 1)
            return self._run.delta_rule(x, gates, settings, states, self.layout)

        return self._recurrent(run, (value.shape[1], key.shape[2], value.shape[2]), key.device)
