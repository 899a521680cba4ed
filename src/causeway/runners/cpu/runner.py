"""Stepping a model that is loaded into the kernels."""

from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from causeway.checkpoint.adapter import Adapter
from causeway.checkpoint.tensors import Tensor
from causeway.models.lora import Lora
from causeway.runners.base import (
    NOT_FINITE,
    Capacity,
    Chunk,
    Draft,
    FinishedStep,
    LoadedWeights,
    Query,
    SequenceParams,
    TokenOutput,
)
from causeway.runners.cpu.assembly import Memories
from causeway.runners.cpu.packing import PANEL
from causeway.runners.spans import image_rows

_LOGIT_ROWS = 96  # computed at a time, so that a long text's logits never exist all at once
_COMMON_TOKENS = 32_768
_SPECIAL_TOKENS = 1024


class LikelyTokens:
    """The panels of a large vocabulary that are worth a draft's time.

    Tokenizers number common tokens first and special ones last. The rest count once they occur.
    """

    def __init__(self, vocabulary: int) -> None:
        every = range(-(-vocabulary // PANEL))
        self._known = {*every[: _COMMON_TOKENS // PANEL], *every[-_SPECIAL_TOKENS // PANEL :]}
        self.panels = sorted(self._known)

    def add(self, tokens: Sequence[int]) -> None:
        if new := {token // PANEL for token in tokens} - self._known:
            self._known |= new
            self.panels = sorted(self._known)


class CpuRunner:
    def __init__(
        self,
        kernels: ModuleType,
        pool: object,
        model: Any,
        memories: Memories,
        tables: Sequence[Tensor],
        capacity: Capacity,
    ) -> None:
        """`tables` are the embeddings that stay in their files."""
        self._memories = memories
        self._tables = tables
        self._kernels = kernels
        self._pool = pool
        self._model = model
        self.capacity = capacity
        self.description = ""
        self.likely: LikelyTokens | None = None  # to which a draft may limit its guesses
        self.draft: Draft | None = None
        self.loaded_weights: LoadedWeights | None = None
        self._params: dict[int, SequenceParams] = {}
        self._sequences: dict[int, object] = {}  # each slot's tokens, blocks and sampling, in C++

    def release(self) -> None:
        del self._model, self._memories
        self.draft = self.loaded_weights = None

    def open(
        self, slot: int, params: SequenceParams, tokens: Sequence[int], blocks: Sequence[int]
    ) -> None:
        self._params[slot] = params
        if self.likely:
            self.likely.add(tokens)
        self._sequences[slot] = self._kernels.Sequence(params, tokens, blocks)

    def restore(self, slot: int, snapshot: int, length: int) -> None:
        cell = self._memories.positions.restore(slot, snapshot, length)
        for layer in self._memories.recurrences:
            layer.states.copy(cell, slot)

    def close(self, slot: int) -> None:
        self._params.pop(slot, None)
        self._sequences.pop(slot, None)

    def attach(self, blocks: Sequence[int], pages: Sequence[int]) -> None:
        for cache in self._memories.sliding:
            cache.attach(blocks, pages)

    def copy_block(self, source: int, target: int) -> None:
        for cache in self._memories.caches:
            cache.copy(source, target)

    def prepare_adapter(self, number: int, adapter: Adapter) -> Callable[[], None]:
        low_ranks = self._memories.low_ranks
        return low_ranks.prepare(number, Lora.beside_others(adapter, low_ranks.program))

    def remove_adapter(self, number: int) -> None:
        self._memories.low_ranks.remove(number)

    def launch(self, chunks: Sequence[Chunk]) -> FinishedStep:
        for chunk in chunks if self.likely else ():
            self.likely.add(chunk.tokens)  # type: ignore[union-attr]
        states = (
            list(map(self._memories.positions.advance, chunks)) if self.capacity.has_state else ()
        )
        looked_up = [
            table.rows_at([token for chunk in chunks for token in chunk.tokens])[:, None]
            for table in self._tables
        ]
        images = image_rows([(self._params[c.slot].spans, c.start, len(c.tokens)) for c in chunks])
        sequences = [self._sequences[chunk.slot] for chunk in chunks]
        self._model.forward(sequences, chunks, states, looked_up, images)
        rows = [(chunk.slot, *asked) for chunk in chunks for asked in chunk.asked()]
        outputs: list[TokenOutput] = []
        for first in range(0, len(rows), _LOGIT_ROWS):
            outputs += self._answer(first, rows[first : first + _LOGIT_ROWS])
        return FinishedStep(outputs)

    def _answer(self, first: int, rows: list[tuple[int, int, Query]]) -> Iterator[TokenOutput]:
        """`rows` has the slot, the length and the query of each output from `first` on."""
        params = self._params
        if not any(params[slot].needs_logits for slot, _, _ in rows):
            for hidden in map(self._hidden, range(first, first + len(rows))):
                yield TokenOutput(0 if np.isfinite(hidden).all() else NOT_FINITE, hidden=hidden)
            return
        size = self.capacity.vocabulary
        logits = self._model.logits(first, len(rows), self.likely.panels if self.likely else [])
        queries = [
            (self._sequences[slot], length, params[slot].key(length), query)
            for slot, length, query in rows
        ]
        for row, found in enumerate(self._kernels.answer(self._pool, logits, size, queries)):
            asked = params[rows[row][0]]
            kept = logits[row, :size].copy() if asked.keep_logits else None
            yield TokenOutput._make(
                (*found, kept, self._hidden(first + row) if asked.keep_hidden else None)
            )

    def _hidden(self, output: int) -> NDArray[np.float32]:
        return np.frombuffer(self._model.hidden(output), np.float32)
