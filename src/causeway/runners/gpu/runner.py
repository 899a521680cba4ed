"""Stepping a network on its device. A step is queued, and the host does not wait for it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from causeway.runners.base import Capacity, Chunk, Draft, LoadedWeights, SequenceParams
from causeway.runners.gpu.forward import Network
from causeway.runners.gpu.graphs import Graphs
from causeway.runners.gpu.operations import Operations
from causeway.runners.torch.devices import working_on
from causeway.runners.torch.layout import Layout, StagedLayout
from causeway.runners.torch.processors import rows_of
from causeway.runners.torch.sampler import LOGIT_ROWS, Answers, DeviceStep
from causeway.runners.torch.slots import Slots
from causeway.runners.torch.transfer import Upload


class GpuRunner:
    def __init__(
        self, network: Network, run: Operations, capacity: Capacity, use_graphs: bool
    ) -> None:
        """The network's cache must have one block more than the capacity, for padding."""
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
            table = self._slots.block_table
            table[-1].fill_(capacity.blocks)
            self._graphs = Graphs(self._forward, table, capacity.sequences) if use_graphs else None

    def open(
        self, slot: int, params: SequenceParams, tokens: Sequence[int], blocks: Sequence[int]
    ) -> None:
        with working_on(self.device):
            self._slots.open(slot, params, tokens, blocks)

    def close(self, slot: int) -> None:
        self._slots.pop(slot, None)

    def launch(self, chunks: Sequence[Chunk]) -> DeviceStep:
        with working_on(self.device):
            slots = self._slots
            upload = Upload()
            staged = StagedLayout(slots, chunks, upload, self._tile_tokens)
            rows = rows_of(slots, chunks)
            tiles = Answers.in_tiles(slots, rows, upload)
            asked = upload.ints([[row.slot for row in rows], [row.length for row in rows]])
            upload.send(self.device)

            layout = staged.arrive()
            graphs = self._graphs
            hidden = (
                graphs.replay(layout) if graphs and graphs.hold(layout) else self._forward(layout)
            )
            owners, lengths = asked.tensor
            parts = (hidden.split(LOGIT_ROWS), slots.adapters[owners].split(LOGIT_ROWS))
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
                slots.history[owners, lengths] = tokens.clamp(min=0).int()
            return DeviceStep(self.device, tiles, results)

    def _forward(self, layout: Layout) -> Tensor:
        return self.network.hidden_states(self._run, layout, self._slots)
