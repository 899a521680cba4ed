"""The ways in which several sequences can share a call of a transformers model.

Each is one of transformers' caches, and stands for ours during one call. A model that asks it for
anything else remembers more than we keep, and so cannot be batched.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import Cache

from causeway.base.errors import UnsupportedError
from causeway.runners.base import BLOCK, Chunk
from causeway.runners.transformers import attention
from causeway.runners.transformers.layers import Layers


class Batching(Cache):
    title: ClassVar[str]
    implementation: ClassVar[str | None] = None  # of attention, if not the model's own
    is_compileable = False
    is_initialized = True
    is_sliding = is_linear = is_dummy = (False,)  # type: ignore[assignment]

    def __init__(self, layers: Layers, chunks: Sequence[Chunk]) -> None:
        self._kept = layers
        self._updates = 0

    @staticmethod
    def calls(chunks: list[Chunk]) -> Iterator[list[Chunk]]:
        """Yield the chunks that can share each call."""
        yield chunks

    def arguments(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def check(self) -> None:
        """Raise if the call that has ended did not use this cache as it is meant."""

    def __getattr__(self, name: str) -> Any:
        if name == "layers":  # which every method that is not replaced here reads
            raise UnsupportedError("it keeps more in its cache than keys, values and known states")
        raise AttributeError(name)

    def __len__(self) -> int:
        return 1

    # The recurrences that we replace keep their states themselves, and hand none back.

    def get_recurrent_state(self, *_: Any, **__: Any) -> None:
        return None

    def get_recurrent_states_to_keep(self, *_: Any, **__: Any) -> int:
        return 0

    def update_recurrent_state(self, state: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        if state is not None:
            raise UnsupportedError("it has a recurrence of its own")


class Ragged(Batching):
    """All chunks lie in one row, and our attention reads each one's pages in place."""

    title = "paged"
    implementation = attention.IMPLEMENTATION

    def arguments(self) -> dict[str, Tensor]:
        layout = self._kept.layout
        return {"input_ids": layout.tokens[None], "position_ids": layout.positions[None]}

    def check(self) -> None:
        if self._updates > self._kept.attended:
            raise UnsupportedError("it has attention of its own")

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        self._updates += 1
        return keys, values

    def get_seq_length(self, layer_idx: Any = 0) -> Any:
        """Return, for each token, what makes its position when its index in the row is added."""
        positions = self._kept.layout.positions
        return positions - torch.arange(len(positions), device=positions.device)

    def get_query_offset(self, layer_idx: Any = 0) -> int:
        return 0

    def get_mask_sizes(self, query_length: Any, layer_idx: Any = 0) -> tuple[int, int]:
        return len(self._kept.layout.positions), 0


class RaggedFromZero(Ragged):
    """For a model that needs the cache's length as a number, but takes positions as they come."""

    def get_seq_length(self, layer_idx: Any = 0) -> int:
        return 0


class Padded(Batching):
    """For a model's own attention, such as ALiBi. It gets a copy of the pages, padded in front."""

    title = "paged, with its own attention"

    def __init__(self, layers: Layers, chunks: Sequence[Chunk]) -> None:
        super().__init__(layers, chunks)
        layout = layers.layout
        self._shape = (len(chunks), len(chunks[0].tokens))
        self._length = max(chunk.start + len(chunk.tokens) for chunk in chunks)
        slots, last = (one.view(self._shape)[:, -1:] for one in (layout.slots, layout.positions))
        seen = last + torch.arange(1 - self._length, 1, device=last.device)
        self._mask = (seen >= 0).long()
        seen = seen.clamp(min=0)
        self._places = layout.block_table[slots, seen // BLOCK].long() * BLOCK + seen % BLOCK

    @staticmethod
    def calls(chunks: list[Chunk]) -> Iterator[list[Chunk]]:
        """Decodes share a call if their lengths are within a factor of two, to bound padding."""
        for is_decode, run in groupby(chunks, lambda chunk: len(chunk.tokens) == 1):
            if not is_decode:
                yield from ([chunk] for chunk in run)
                continue
            ordered = sorted(run, key=lambda chunk: chunk.start)
            for _, alike in groupby(ordered, lambda c: max(c.start, 8 * BLOCK).bit_length()):
                yield list(alike)

    def arguments(self) -> dict[str, Tensor]:
        layout = self._kept.layout
        return {
            "input_ids": layout.tokens.view(self._shape),
            "position_ids": layout.positions.view(self._shape),
            "attention_mask": self._mask,
        }

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:  # type: ignore[override]
        """Both are [batch, heads, tokens, size]."""
        rows = (one.transpose(1, 2).flatten(0, 1) for one in (keys, values))
        return tuple(self._kept.remember(one, self._places).transpose(1, 2) for one in rows)

    def update_indexer(self, keys: Tensor, *_: Any, **__: Any) -> Any:
        """These are [batch, tokens, size], and choose the tokens that sparse attention reads."""
        return self._kept.remember(keys.flatten(0, 1), self._places)

    def get_seq_length(self, layer_idx: Any = 0) -> int:
        return self._length - self._shape[1]

    get_query_offset = get_seq_length

    def get_mask_sizes(self, query_length: Any, layer_idx: Any = 0) -> tuple[int, int]:
        return self._length, 0


class PaddedWithoutPositions(Padded):
    """For a model that counts its positions from another number than 0."""

    @staticmethod
    def calls(chunks: list[Chunk]) -> Iterator[list[Chunk]]:
        return ([chunk] for chunk in chunks)

    title = "paged, with its own attention, a sequence at a time"

    def arguments(self) -> dict[str, Tensor]:
        return {"input_ids": super().arguments()["input_ids"]}


BATCHINGS: list[type[Batching]] = [Ragged, RaggedFromZero, Padded, PaddedWithoutPositions]
