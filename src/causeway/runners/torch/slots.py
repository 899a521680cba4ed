"""What the slots of a runner on PyTorch hold: on the host, and on the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from causeway.runners.base import BLOCK, SequenceParams, blocks_for
from causeway.runners.torch.transfer import to_device


@dataclass
class Slot:
    params: SequenceParams
    biases: tuple[torch.Tensor, torch.Tensor] | None  # tokens, and what is added to their logits
    is_plain: bool  # no setting changes its logits
    private_cache: tuple[Any, int] = (None, 0)  # an unpaged model's own cache, and its length


class Slots(dict[int, Slot]):
    def __init__(self, count: int, context: int, device: torch.device) -> None:
        self.device = device
        # A kernel that samples from the whole vocabulary in one launch, if the runner has one.
        self.draw_from_nucleus: Callable[..., torch.Tensor] | None = None
        self.block_table = torch.zeros(count, blocks_for(context), dtype=torch.int32, device=device)
        self.adapters = torch.zeros(count, dtype=torch.int32, device=device)
        self.is_long = torch.zeros(count, dtype=torch.bool, device=device)
        self.rope_shifts = torch.zeros(count, dtype=torch.int32, device=device)
        # [slots, positions]: each sequence's tokens. It widens with the longest.
        self.history = torch.zeros(count, BLOCK, dtype=torch.int32, device=device)

    def open(
        self, slot: int, params: SequenceParams, tokens: Sequence[int], blocks: Sequence[int]
    ) -> None:
        sampling, biases = params.sampling, None
        if given := sampling.biases():
            biases = (
                self._send(list(given), torch.long),
                self._send(list(given.values()), torch.float),
            )
        self[slot] = Slot(
            params, biases, not (given or sampling.has_penalties or sampling.min_new_tokens)
        )
        self.adapters[slot].fill_(params.adapter)
        self.is_long[slot].fill_(params.is_long)
        self.rope_shifts[slot].fill_(params.rope_shift)
        if tokens:
            self.reserve(len(tokens))
            self.history[slot, : len(tokens)] = self._send(tokens, torch.int32)
            self.block_table[slot, : len(blocks)] = self._send(blocks, torch.int32)

    def reserve(self, length: int) -> None:
        if length > (width := self.history.shape[1]):
            self.history = torch.nn.functional.pad(self.history, (0, 2 * length - width))

    def _send(self, values: Sequence[float], dtype: torch.dtype) -> torch.Tensor:
        return to_device(torch.tensor(values, dtype=dtype), self.device)
