"""A step of the torch runner, as one or more calls of the model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import torch

from causeway.runners.base import Capacity, Chunk, SequenceParams
from causeway.runners.states import StateUse
from causeway.runners.torch.layout import StagedLayout
from causeway.runners.torch.processors import rows_of
from causeway.runners.torch.sampler import LOGIT_ROWS, Answers, DeviceStep
from causeway.runners.torch.slots import Slots
from causeway.runners.torch.transfer import Upload
from causeway.runners.transformers.batching import Batching
from causeway.runners.transformers.forward import Forward
from causeway.runners.transformers.kernels import Kernels

if TYPE_CHECKING:  # it needs PEFT
    from causeway.runners.transformers.adapters import Adapters


class Way(NamedTuple):
    batching: type[Batching] | None  # None runs each sequence alone, with a cache of its own
    tile_tokens: int | None = None  # of Triton's attention


@dataclass
class _Pass:
    """One call of the model, and the answers to its chunks' queries."""

    chunks: list[Chunk]
    states: list[StateUse]
    staged: StagedLayout
    answers: list[Answers]


class Passes:
    def __init__(
        self,
        forward: Forward,
        kernels: Kernels,
        way: Way,
        capacity: Capacity,
        adapters: "Adapters | None",
    ) -> None:
        self._forward = forward
        self._capacity = capacity
        self.adapters = adapters
        self.way = way
        self.slots = Slots(capacity.sequences, capacity.context, kernels.device)
        self.layers = kernels.layers(capacity)
        # A GPU takes the logits of a full batch of decodes at once.
        self._most_logits = LOGIT_ROWS * -(-capacity.sequences // LOGIT_ROWS)

    def open(
        self, slot: int, params: SequenceParams, tokens: Sequence[int], blocks: Sequence[int]
    ) -> None:
        self.slots.open(slot, params, tokens, blocks)
        self.layers.open(slot, params, tokens, blocks)

    def launch(self, chunks: Sequence[Chunk]) -> DeviceStep:
        upload = Upload()
        passes = [self._prepare(members, upload) for members in self._split(chunks)]
        upload.send(self.slots.device)
        results = [tensors for one in passes for tensors in self._run(one)]

        ran = [chunk for one in passes for chunk in one.chunks]
        starts = accumulate((len(chunk.queries) for chunk in ran), initial=0)
        first_row = {chunk.slot: start for chunk, start in zip(ran, starts, strict=False)}
        order = [first_row[chunk.slot] + n for chunk in chunks for n in range(len(chunk.queries))]
        tiles = [tile for one in passes for tile in one.answers]
        return DeviceStep(self.slots.device, tiles, results, order)

    def _batching_of(self, chunk: Chunk) -> type[Batching] | None:
        return None if self.slots[chunk.slot].params.is_long else self.way.batching

    def _adapter_of(self, chunk: Chunk) -> int:
        return self.slots[chunk.slot].params.adapter

    def _split(self, chunks: Sequence[Chunk]) -> Iterator[list[Chunk]]:
        """Yield the chunks that can share each call. A chunk may read an earlier one's blocks."""
        mix = not self.adapters or self.adapters.mix
        shared: dict[int, list[Chunk]] = {}
        for chunk in sorted(chunks, key=self._adapter_of):
            if self._batching_of(chunk):
                shared.setdefault(0 if mix else self._adapter_of(chunk), []).append(chunk)
            else:
                yield [chunk]
        for members in shared.values():
            assert self.way.batching is not None
            yield from self.way.batching.calls(members)

    def _prepare(self, chunks: list[Chunk], upload: Upload) -> _Pass:
        slots = self.slots
        states = list(map(self.layers.positions.advance, chunks)) * self._capacity.has_state
        staged = StagedLayout(slots, chunks, upload, self.way.tile_tokens, states)
        return _Pass(
            chunks, states, staged, Answers.in_tiles(slots, rows_of(slots, chunks), upload)
        )

    def _run(self, one: _Pass) -> Iterator[list[torch.Tensor]]:
        if self.adapters:
            self.adapters.select([(self._adapter_of(c), len(c.tokens)) for c in one.chunks])
        layout = one.staged.arrive()
        most_logits = self._most_logits * any(tile.needs_logits for tile in one.answers)
        if batching := self._batching_of(one.chunks[0]):
            self.layers.begin(one.chunks, one.states, layout)
            cache = batching(self.layers, one.chunks)
            outputs = self._forward.batched(cache, self.layers, self.slots, most_logits)
        else:
            outputs = self._forward.alone(self.slots, one.chunks[0], most_logits)
        for index, tile in enumerate(one.answers):
            first = index * LOGIT_ROWS
            logits = hidden = outputs.hidden[first : first + LOGIT_ROWS]
            if tile.needs_logits:
                logits = self._forward.logits(outputs, first)[
                    :, : self._capacity.vocabulary or None
                ]
            yield tile.compute(logits, hidden)
