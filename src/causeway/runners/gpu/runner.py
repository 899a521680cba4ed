"""Stepping a network on its device. A step is queued, and the host does not wait for it."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from causeway.checkpoint.adapter import Adapter
from causeway.models.lora import Lora
from causeway.runners.base import Capacity, Chunk, Draft, LoadedWeights, SequenceParams
from causeway.runners.gpu.forward import Network
from causeway.runners.gpu.graphs import Graphs
from causeway.runners.gpu.operations import Operations
from causeway.runners.gpu.tensors import LowRank, low_rank_factors
from causeway.runners.states import StatePositions
from causeway.runners.torch.devices import reclaim, working_on
from causeway.runners.torch.layout import Layout, StagedLayout
from causeway.runners.torch.processors import rows_of
from causeway.runners.torch.sampler import LOGIT_ROWS, Answers, DeviceStep
from causeway.runners.torch.slots import Slots
from causeway.runners.torch.transfer import Upload, to_device


class GpuRunner:
    def __init__(
        self,
        network: Network,
        run: Operations,
        capacity: Capacity,
        use_graphs: bool,
        drafts_for: "GpuRunner | None" = None,
    ) -> None:
        """The network's cache needs one block and one slot more than the capacity, for padding.

        A draft that shares the cache of the runner that it `drafts_for` never changes a state.
        """
        self._commits = drafts_for is None
        self._positions: StatePositions = (
            drafts_for._positions if drafts_for else StatePositions(capacity.sequences + 1)
        )
        self.network = network
        self.capacity = capacity
        self.description = ""
        self.draft: Draft | None = None
        self.loaded_weights: LoadedWeights | None = None
        self.device = network.device
        self.dtype = network.dtype
        self._run = run
        self._tile_tokens = network.tile_tokens(run)
        with working_on(self.device):
            self._slots = Slots(capacity.sequences + 1, capacity.context, self.device)
            self._slots.draw_from_nucleus = run.draw_from_nucleus
            self._slots.block_table[-1].fill_(capacity.blocks)
            self._graphs = self._capture() if use_graphs else None

    def _capture(self) -> Graphs:
        return Graphs(self._forward, self._slots.block_table, self.capacity.sequences)

    def release(self) -> None:
        if self.draft and (drafts := self.draft.runner()):
            drafts.release()
        del self.network, self._slots
        self._graphs = self.draft = self.loaded_weights = None
        reclaim()

    def open(
        self, slot: int, params: SequenceParams, tokens: Sequence[int], blocks: Sequence[int]
    ) -> None:
        with working_on(self.device):
            self._slots.open(slot, params, tokens, blocks)

    def restore(self, slot: int, snapshot: int, length: int) -> None:
        cell = self._positions.restore(slot, snapshot, length)
        with working_on(self.device):
            for layer in self.network.recurrences:
                layer.states[slot] = layer.states[cell]

    def close(self, slot: int) -> None:
        self._slots.pop(slot, None)

    def attach(self, blocks: Sequence[int], pages: Sequence[int]) -> None:
        assert self.network.pages is not None
        with working_on(self.device):
            sent = to_device(torch.tensor([blocks, pages], dtype=torch.int32), self.device)
            self.network.pages[sent[0]] = sent[1]

    def prepare_adapter(self, number: int, adapter: Adapter) -> Callable[[], None]:
        lora, linears = Lora.beside_others(adapter, self.network.program), self.network.linears()
        on_host = [low_rank_factors(lora, op, torch.device("cpu"), self.dtype) for op, _ in linears]
        return lambda: self._set_adapter(number, on_host)

    def remove_adapter(self, number: int) -> None:
        self._set_adapter(number, [None] * len(self.network.linears()))

    def _set_adapter(self, number: int, factors: list[tuple[Tensor, Tensor] | None]) -> None:
        """Adapters lie side by side, so a change moves them, and graphs are captured again."""
        draft = self.draft.runner() if self.draft and self.draft.shares_cache else None
        runners = [self, draft] if isinstance(draft, GpuRunner) else [self]
        with working_on(self.device):
            changed = []
            for (_, held), pair in zip(self.network.linears(), factors, strict=True):
                parts = dict(held.low_rank.parts if held.low_rank else {})
                parts.pop(number, None)
                if pair:
                    parts[number] = (pair[0].to(self.device), pair[1].to(self.device))
                changed.append(LowRank.of(parts))
            for runner in runners:
                for (_, held), low_rank in zip(runner.network.linears(), changed, strict=True):
                    held.low_rank = low_rank
                if runner._graphs:
                    runner._graphs = None  # which frees their memory first
                    runner._graphs = runner._capture()

    def launch(self, chunks: Sequence[Chunk]) -> DeviceStep:
        with working_on(self.device):
            slots = self._slots
            upload = Upload()
            stateful = chunks if self.capacity.has_state else ()
            states = [self._positions.advance(chunk, self._commits) for chunk in stateful]
            staged = StagedLayout(slots, chunks, upload, self._tile_tokens, states)
            rows = rows_of(slots, chunks)
            tiles = Answers.in_tiles(slots, rows, upload)
            owners = upload.ints([row.slot for row in rows])
            ending = [chunk for chunk in chunks if chunk.queries]
            last_rows = accumulate((len(chunk.queries) for chunk in ending), initial=-1)
            newest = upload.ints([list(last_rows)[1:], [c.start + len(c.tokens) for c in ending]])
            upload.send(self.device)

            layout = staged.arrive()
            graphs = self._graphs
            hidden = (
                graphs.replay(layout) if graphs and graphs.hold(layout) else self._forward(layout)
            )
            parts = (hidden.split(LOGIT_ROWS), slots.adapters[owners.tensor].split(LOGIT_ROWS))
            results = [
                tile.compute(
                    self.network.logits(self._run, states, adapters)
                    if tile.needs_logits
                    else states,
                    states,
                )
                for tile, states, adapters in zip(tiles, *parts, strict=False)
            ]
            if results:  # a PENDING token of the next step is read from here
                tokens = torch.cat([result[0] for result in results])
                last, lengths = newest.tensor
                slots.history[owners.tensor[last], lengths] = tokens[last].clamp(min=0).int()
            return DeviceStep(self.device, tiles, results)

    def _forward(self, layout: Layout) -> Tensor:
        return self.network.hidden_states(self._run, layout, self._slots)
