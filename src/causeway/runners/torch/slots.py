"""What the slots of a runner on PyTorch hold: on the host, and on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from causeway.runners.base import BLOCK, Chunk, Rules
from causeway.runners.torch.transfer import Upload, to_device


@dataclass
class Slot:
    rules: Rules
    tokens: list[int]
    blocks: list[int]
    biases: tuple[torch.Tensor, torch.Tensor] | None  # tokens, and what is added to their logits
    private_cache: tuple[Any, int] = (None, 0)  # an unpaged model's own cache, and its length


class Slots(dict[int, Slot]):
    def __init__(self, count: int, device: torch.device) -> None:
        self.device = device
        # [slots, positions]: the tokens that penalties count. It widens with the longest text.
        self.history = torch.zeros(count, BLOCK, dtype=torch.int32, device=device)

    def open(self, slot: int, rules: Rules, tokens: Sequence[int], blocks: Sequence[int]) -> None:
        biases = None
        if given := rules.sampling.biases():
            ids = torch.tensor(list(given))
            values = torch.tensor(list(given.values())).float()
            biases = to_device(ids, self.device), to_device(values, self.device)
        self[slot] = Slot(rules, list(tokens), list(blocks), biases)
        if tokens and rules.sampling.has_penalties:
            self.reserve(len(tokens))
            self.history[slot, : len(tokens)] = to_device(torch.tensor(tokens), self.device)

    def reserve(self, length: int) -> None:
        if length > (width := self.history.shape[1]):
            self.history = torch.nn.functional.pad(self.history, (0, 2 * length - width))


class NewTokens:
    """A step's tokens, in the order of its chunks. Making this writes them into their slots."""

    def __init__(self, slots: Slots, chunks: Sequence[Chunk], upload: Upload) -> None:
        owners: list[int] = []
        positions: list[int] = []
        tokens: list[int] = []
        for chunk in chunks:
            slot = slots[chunk.slot]
            slot.tokens[chunk.start :] = chunk.tokens
            slot.blocks[chunk.start // BLOCK :] = chunk.blocks
            owners += [chunk.slot] * len(chunk.tokens)
            positions += range(chunk.start, chunk.start + len(chunk.tokens))
            tokens += chunk.tokens
        slots.reserve(max(positions) + 1)
        self._slots = slots
        self._table = upload.ints([owners, positions, tokens])

    def record(self) -> None:
        """Write them into the history on the device, once the upload has been sent."""
        owners, positions, tokens = self._table.tensor
        self._slots.history[owners, positions] = tokens.int()
