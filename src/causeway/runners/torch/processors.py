"""Penalties, biases and bans, applied to logits on the device."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from causeway.runners.base import Chunk, Query, SequenceParams
from causeway.runners.torch.slots import Slots
from causeway.runners.torch.transfer import Upload


class Row(NamedTuple):
    """One row of logits: a query about the token after the first `length` of a slot."""

    slot: int
    params: SequenceParams
    length: int
    query: Query


def rows_of(slots: Slots, chunks: Sequence[Chunk]) -> list[Row]:
    return [
        Row(chunk.slot, slots[chunk.slot].params, length, query)
        for chunk in chunks
        for length, query in chunk.asked()
    ]


class _Penalties:
    """Counted from the history on the device, so the host's work is the same at any length."""

    def __init__(self, slots: Slots, rows: dict[int, Row], upload: Upload) -> None:
        self._slots = slots
        samplings = [row.params.sampling for row in rows.values()]
        self._total = sum(row.length for row in rows.values())
        self._counts_replies = any(s.presence_penalty or s.frequency_penalty for s in samplings)
        self._places = upload.ints(
            [(index, row.slot, row.length, row.params.prompt_length) for index, row in rows.items()]
        )
        self._factors = upload.floats(
            [(s.repetition_penalty, s.presence_penalty, s.frequency_penalty) for s in samplings]
        )

    def apply(self, logits: torch.Tensor) -> None:
        rows, slots, lengths, prompt_lengths = self._places.tensor.unbind(1)
        # Each of these has an entry for every token of every row's text, with no padding.
        owner = torch.repeat_interleave(lengths, output_size=self._total)
        positions = torch.arange(self._total, device=logits.device)
        positions -= (lengths.cumsum(0) - lengths)[owner]
        places = rows[owner] * logits.shape[1] + self._slots.history[slots[owner], positions]
        repetition, presence, frequency = self._factors.tensor[owner].unbind(1)

        flat = logits.view(-1)
        seen = flat[places]
        seen = torch.where(seen < 0, seen * repetition, seen / repetition)
        if self._counts_replies:
            in_reply = (positions >= prompt_lengths[owner]).float()
            counts = torch.zeros_like(flat).index_add_(0, places, in_reply)[places]
            seen -= (counts > 0) * presence + counts * frequency
        flat[places] = seen  # a token that occurs twice is given the same value twice


class Processors:
    def __init__(self, slots: Slots, rows: Sequence[Row], upload: Upload) -> None:
        penalised = {n: row for n, row in enumerate(rows) if row.params.sampling.has_penalties}
        self._penalties = _Penalties(slots, penalised, upload) if penalised else None

        biased = {n: biases for n, row in enumerate(rows) if (biases := slots[row.slot].biases)}
        self._biases = list(biased.values())
        self._biased = upload.ints([list(biased), [len(tokens) for tokens, _ in self._biases]])

        first = [(n, *bias) for n, row in enumerate(rows) for bias in _first_biases(row)]
        self._first_places = upload.ints([[n for n, _, _ in first], [t for _, t, _ in first]])
        self._first_biases = upload.floats([bias for _, _, bias in first])

        masks = {n: row.query.allowed for n, row in enumerate(rows) if row.query.allowed}
        words = -(-max(map(len, masks.values()), default=0) // 4)
        self._masked = upload.ints(list(masks))
        self._masks = upload.ints(
            [np.frombuffer(mask.ljust(4 * words, b"\0"), "<i4") for mask in masks.values()]
        )

    def apply(self, logits: torch.Tensor) -> None:
        """logits: [rows, vocabulary], changed in place."""
        if self._first_biases.array.size:
            rows, tokens = self._first_places.tensor
            places = rows * logits.shape[1] + tokens
            logits.view(-1).index_add_(0, places, self._first_biases.tensor)
        if self._penalties:
            self._penalties.apply(logits)
        if self._biases:
            tokens, values = (torch.cat(parts) for parts in zip(*self._biases, strict=True))
            rows, counts = self._biased.tensor
            logits[rows.repeat_interleave(counts, output_size=len(tokens)), tokens] += values
        if self._masked.array.size:
            bits = self._masks.tensor[..., None] >> torch.arange(32, device=logits.device) & 1
            bits = bits.flatten(1)
            bits = torch.nn.functional.pad(bits, (0, logits.shape[1] - bits.shape[1]))
            rows = self._masked.tensor
            logits[rows] = logits[rows].masked_fill(bits == 0, -math.inf)


def _first_biases(row: Row) -> list[tuple[int, float]]:
    """Return the biases that come before the penalties."""
    params = row.params
    too_soon = row.length - params.prompt_length < params.sampling.min_new_tokens
    return [*row.query.biases, *((token, -math.inf) for token in params.end_tokens if too_soon)]
