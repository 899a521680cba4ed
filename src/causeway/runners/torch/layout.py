"""A step's ragged batch as tensors. Each token is a row, and no row is padding."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from causeway.runners.base import BLOCK, PENDING, Chunk
from causeway.runners.spans import AHEAD, EMBEDDING, POSITION, ImageRows, image_rows
from causeway.runners.states import StateUse
from causeway.runners.torch.slots import Slots
from causeway.runners.torch.transfer import Upload, to_device

_GROUP_TOKENS = 512  # of one chunk that attend in one call, which bounds the mask
_GROUP_KEYS = 2**16  # that one call gathers, unless a single sequence has more


@dataclass
class Group:
    """Equally many rows from each of several sequences of like length, for attention in PyTorch."""

    rows: torch.Tensor  # [sequences, tokens]
    reach: int  # the most positions that any of them sees
    views: dict[Any, Any] = field(default_factory=dict)  # kept from one layer to the next


class Segment(NamedTuple):
    """A chunk's rows, as a recurrent layer takes them."""

    first_row: int
    rows: int
    committed: int  # how many of them the slot's state takes in
    snapshot_at: int  # the row, counted from the first, before which it is copied. Negative: none.
    snapshot_cell: int


class Images(NamedTuple):
    """A step's `ImageRows`, on the device."""

    host: ImageRows
    table: torch.Tensor
    rows: torch.Tensor  # those that are given an embedding
    embeddings: torch.Tensor


@dataclass
class Layout:
    tokens: torch.Tensor  # [rows], like the next two
    slots: torch.Tensor
    positions: torch.Tensor
    block_table: torch.Tensor  # [slots, blocks]
    outputs: torch.Tensor | None = None  # the rows whose logits are wanted; None for all
    # For Triton's attention: [tiles, 2], the first row and the count of some tokens of one chunk.
    # With none, each row is a tile.
    tiles: torch.Tensor | None = None
    groups: Sequence[Group] = ()
    # For recurrent layers: each chunk's `Segment`, as a tensor [chunks, 5] and on the host.
    segments: torch.Tensor | None = None
    segment_list: Sequence[tuple[Segment, StateUse]] = ()
    images: Images | None = None

    def rope_positions(self, slots: Slots) -> torch.Tensor:
        """Return [rows, 1], or [rows, 3] in a step with images."""
        if self.images:
            return self.images.table[:, POSITION]
        return (self.positions + slots.rope_shifts[self.slots])[:, None]

    def ahead(self, is_sliding: bool) -> torch.Tensor | None:
        """Return how many later tokens each row sees, or None if none sees any."""
        column, images = AHEAD + is_sliding, self.images
        is_used = images and images.host.table[:, column].any()
        return images.table[:, column].contiguous() if images and is_used else None

    @functools.cached_property
    def places(self) -> torch.Tensor:
        """Where in the cache each row's key and value go."""
        blocks = self.block_table[self.slots, self.positions // BLOCK]
        return blocks.long() * BLOCK + self.positions % BLOCK


class StagedLayout:
    """A layout that waits for its upload."""

    def __init__(
        self,
        slots: Slots,
        chunks: Sequence[Chunk],
        upload: Upload,
        tile_tokens: int | None,
        states: Sequence[StateUse] = (),
    ) -> None:
        """`tile_tokens` is the most in a tile of Triton's attention. None makes groups instead."""
        self._slots = slots
        blocks = [
            (chunk.slot, index, block)
            for chunk in chunks
            for index, block in enumerate(chunk.blocks, chunk.start // BLOCK)
        ]
        self._segment_list = []
        if states:
            chunks = list(map(_from_its_state, chunks, states))
            self._segment_list = list(zip(_segments(chunks, states), states, strict=True))
        self._segments = upload.ints([one for one, _ in self._segment_list]) if states else None
        tokens: list[int] = []
        owners: list[int] = []
        positions: list[int] = []
        outputs: list[int] = []
        for slot, start, fed, _, queries, _, _ in chunks:
            tokens += fed
            owners += [slot] * len(fed)
            positions += range(start, start + len(fed))
            outputs += range(len(tokens) - len(queries), len(tokens))
        slots.reserve(max(positions) + 2)  # with room for the token that is sampled
        self._has_pending = PENDING in tokens
        self._rows = upload.ints([tokens, owners, positions])
        self._blocks = upload.ints(np.transpose(blocks))
        self._outputs = upload.ints(outputs) if len(outputs) < len(tokens) else None
        self._images = None
        ahead = 0
        if found := image_rows(
            [(slots[c.slot].params.spans, c.start, len(c.tokens)) for c in chunks]
        ):
            given = np.flatnonzero(found.table[:, EMBEDDING] >= 0)
            self._images = (found, upload.ints(found.table), upload.ints(given))
            ahead = int(found.table[:, AHEAD:].max())
        self._tiles = None
        self._groups = []
        if tile_tokens is None:
            self._groups = [(upload.ints(rows), reach + ahead) for rows, reach in _groups(chunks)]
        elif len(tokens) > len(chunks):
            self._tiles = upload.ints([piece[:2] for piece in _pieces(chunks, tile_tokens)])

    def arrive(self) -> Layout:
        """Write the step's tokens and blocks into their slots, once the upload has been sent."""
        slots = self._slots
        tokens, owners, positions = self._rows.tensor
        if self._has_pending:
            tokens = torch.where(tokens == PENDING, slots.history[owners, positions], tokens)
        slots.history[owners, positions] = tokens.int()
        block_owners, indices, blocks = self._blocks.tensor
        slots.block_table[block_owners, indices] = blocks.int()
        images = None
        if self._images:
            host, table, given = self._images
            embeddings = to_device(torch.from_numpy(host.embeddings), slots.device)
            images = Images(host, table.tensor, given.tensor, embeddings)
        return Layout(
            tokens,
            owners,
            positions,
            slots.block_table,
            self._outputs.tensor if self._outputs else None,
            self._tiles.tensor if self._tiles else None,
            [Group(rows.tensor, reach) for rows, reach in self._groups],
            self._segments.tensor if self._segments else None,
            self._segment_list,
            images,
        )


def _from_its_state(chunk: Chunk, use: StateUse) -> Chunk:
    """Feed again the accepted drafts that a state has not taken in. The device has their tokens."""
    again = (PENDING,) * (chunk.start - use.first)
    return chunk._replace(start=use.first, tokens=again + chunk.tokens) if again else chunk


def _segments(chunks: Sequence[Chunk], states: Sequence[StateUse]) -> Iterator[Segment]:
    first_row = 0
    for chunk, (_, first, commit, cell, snapshot_at) in zip(chunks, states, strict=True):
        yield Segment(first_row, len(chunk.tokens), commit - first, snapshot_at - first, cell)
        first_row += len(chunk.tokens)


def _pieces(chunks: Sequence[Chunk], most: int) -> Iterator[tuple[int, int, int]]:
    """Each chunk cut into pieces: their first rows, token counts and end positions."""
    first_rows = accumulate((len(chunk.tokens) for chunk in chunks), initial=0)
    for chunk, first_row in zip(chunks, first_rows, strict=False):
        for done in range(0, len(chunk.tokens), most):
            count = min(most, len(chunk.tokens) - done)
            yield first_row + done, count, chunk.start + done + count


def _groups(chunks: Sequence[Chunk]) -> Iterator[tuple[list[range], int]]:
    """Pieces share a group if their lengths are within a factor of two, so padding is bounded."""
    alike: dict[tuple[int, int], list[tuple[range, int]]] = {}
    for first_row, count, end in _pieces(chunks, _GROUP_TOKENS):
        size_class = max(end, 2 * BLOCK).bit_length()
        alike.setdefault((count, size_class), []).append((range(first_row, first_row + count), end))
    for (count, size_class), members in alike.items():
        most = max(1, min(_GROUP_KEYS >> size_class, _GROUP_TOKENS // count))
        for first in range(0, len(members), most):
            rows, ends = zip(*members[first : first + most], strict=True)
            yield list(rows), max(ends)
