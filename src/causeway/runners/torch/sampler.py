"""Sampling and scoring on the device. Only the chosen tokens and their scores leave it.

Nothing here branches on a tensor's value, which would wait for the device.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from causeway.runners.base import NONE_ALLOWED, NOT_FINITE, Query, TokenOutput
from causeway.runners.torch.devices import working_on
from causeway.runners.torch.noise import draw
from causeway.runners.torch.processors import Processors, Row
from causeway.runners.torch.slots import Slots
from causeway.runners.torch.transfer import Download, Upload

LOGIT_ROWS = 128  # widened to float32 at a time
_RESULTS = 7  # tensors that `Answers.compute` returns
_TIES = 32  # candidates beyond top_k, for those that tie with the last of it
_PLAIN = Query()
_LARGEST = torch.finfo(torch.float32).max


def _kind(row: Row) -> tuple[bool, bool]:
    sampling = row.params.sampling
    return sampling.temperature == 0, sampling.top_k == 0


class _Draws:
    """Rows that are sampled in one way: greedily, from the top k, or from the whole vocabulary."""

    def __init__(self, slots: Slots, rows: dict[int, Row], upload: Upload) -> None:
        self.rows = upload.ints(list(rows))
        listed = list(rows.values())
        options = self._options = [row.params.sampling for row in listed]
        self._greedy, self._whole = _kind(listed[0])
        is_plain = all(slots[row.slot].is_plain and row.query == _PLAIN for row in listed)
        self._processors = None if is_plain else Processors(slots, listed, upload)
        self._top_k = upload.ints([option.top_k for option in options])
        self._filters = upload.floats(
            [(o.temperature, o.top_p, o.min_p, o.typical_p) for o in options]
        )
        keys = np.array([row.params.key(row.length) for row in listed], np.uint32)
        self._keys = upload.ints(keys.view(np.int32))
        self._nucleus = slots.draw_from_nucleus

    def choose(self, all_logits: torch.Tensor) -> torch.Tensor:
        logits = all_logits[self.rows.tensor]
        if self._processors:
            self._processors.apply(logits)
        peak, chosen = logits.max(-1)
        if not self._greedy:
            chosen = self._sample(logits, peak[:, None])
        return chosen.masked_fill(peak == -math.inf, NONE_ALLOWED)

    def _sample(self, logits: torch.Tensor, peak: torch.Tensor) -> torch.Tensor:
        options, size = self._options, logits.shape[1]
        is_typical = any(option.typical_p < 1 for option in options)
        if self._whole and self._nucleus and not is_typical:
            return self._nucleus(logits, peak, self._filters.tensor, self._keys.tensor)
        temperature, top_p, min_p, typical_p = self._filters.tensor.split(1, dim=1)
        if self._whole:
            tokens = torch.arange(size, device=logits.device).expand_as(logits)
        else:
            logits, tokens = logits.topk(min(size, max(o.top_k for o in options) + _TIES))
        surprise = ((peak - logits) / temperature).clamp(max=_LARGEST)
        weights = (-surprise).exp()
        if not self._whole:
            weights = weights * (logits >= logits.gather(1, self._top_k.tensor[:, None] - 1))
        lowest = _lowest_by_digits if self._whole else _lowest_in_order
        if any(option.top_p < 1 for option in options):
            weights = weights * (lowest(top_p, surprise, weights) | (top_p >= 1))
        weights = weights * (weights >= min_p)
        if is_typical:
            mean = (weights * surprise).sum(1, keepdim=True) / weights.sum(1, keepdim=True)
            kept = _lowest_by_digits(typical_p, (surprise - mean).abs(), weights)
            weights = weights * (kept | (typical_p >= 1))
        return tokens.gather(1, draw(weights, tokens, self._keys.tensor)[:, None])[:, 0]


def _first_reaching(held: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """Return the first column at which a running total is `wanted`, or else its whole."""
    return (held < wanted.minimum(held[:, -1:])).sum(1, keepdim=True)


def _lowest_in_order(
    share: torch.Tensor, keys: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """Mark the lowest keys that hold `share` of the mass, where the keys are in rising order."""
    held = weights.cumsum(1)
    return keys <= keys.gather(1, _first_reaching(held, share * held[:, -1:]))


def _lowest_by_digits(
    share: torch.Tensor, keys: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """The same for any order, without a sort.

    Floats that are not negative are ordered as their bits are, so histograms of the bits' digits
    find the exact limit.
    """
    bits = keys.abs().view(torch.int32).long()
    wanted = share * weights.sum(1, keepdim=True)
    limit = bits.new_zeros(len(bits), 1)
    for shift in (24, 16, 8, 0):
        digits = bits >> shift & 255
        masses = weights.new_zeros(len(bits), 256).scatter_add_(1, digits, weights)
        held = masses.cumsum(1)
        digit = _first_reaching(held, wanted.clamp(min=1e-37))
        wanted = wanted - (held - masses).gather(1, digit)
        weights = weights * (digits == digit)
        limit |= digit << shift
    return bits <= limit


class Answers:
    """Some queries: packed for the upload, answered on the device, and read from the download."""

    def __init__(self, slots: Slots, rows: Sequence[Row], upload: Upload) -> None:
        self._rows = rows
        # If not, the hidden states stand in for logits, and are only checked to be finite.
        self.needs_logits = any(row.params.needs_logits for row in rows)
        self._given = upload.ints([row.query.token or 0 for row in rows])
        kinds: dict[tuple[bool, bool], dict[int, Row]] = {}
        for index, row in enumerate(rows):
            if row.query.token is None and self.needs_logits:
                kinds.setdefault(_kind(row), {})[index] = row
        self._draws = [_Draws(slots, members, upload) for members in kinds.values()]
        scored = (r for r in rows if r.query.token is not None or r.params.alternatives is not None)
        scored = (row for row in scored if self.needs_logits)
        self._alternatives = max((row.params.alternatives or 0 for row in scored), default=None)
        self._kept = upload.ints([n for n, row in enumerate(rows) if row.params.keep_logits])
        self._states = upload.ints([n for n, row in enumerate(rows) if row.params.keep_hidden])

    @classmethod
    def in_tiles(cls, slots: Slots, rows: Sequence[Row], upload: Upload) -> list["Answers"]:
        starts = range(0, len(rows), LOGIT_ROWS)
        return [cls(slots, rows[start : start + LOGIT_ROWS], upload) for start in starts]

    def compute(self, logits: torch.Tensor, hidden: torch.Tensor) -> list[torch.Tensor]:
        """Tokens, their logprobs and ranks, alternatives and theirs, kept logits, kept states."""
        logits = logits.float()
        tokens = self._given.tensor.clone()
        for draws in self._draws:
            tokens[draws.rows.tensor] = draws.choose(logits)
        tokens = tokens.masked_fill(~logits.amax(1).isfinite(), NOT_FINITE)
        kept = [logits[self._kept.tensor], hidden[self._states.tensor].float()]
        if self._alternatives is None:
            return [tokens, *[tokens.new_zeros(len(tokens), size) for size in (1, 1, 0, 0)], *kept]
        logprobs = logits.log_softmax(1)
        chosen = logprobs.gather(1, tokens.clamp(min=0)[:, None])
        best, others = logprobs.topk(min(self._alternatives, logits.shape[1]))
        return [tokens, chosen, (logprobs > chosen).sum(1, keepdim=True) + 1, others, best, *kept]

    def read(self, arrays: Sequence[NDArray[Any]]) -> list[TokenOutput]:
        if self._alternatives is None and not any(map(len, arrays[-2:])):
            return list(map(TokenOutput, arrays[0].tolist()))
        kept, states = map(iter, arrays[-2:])
        outputs = []
        columns = zip(self._rows, *(array.tolist() for array in arrays[:-2]), strict=True)
        for row, token, (logprob,), (rank,), others, best in columns:
            alternatives = list(zip(others, best, strict=True))[: row.params.alternatives or 0]
            logits = next(kept) if row.params.keep_logits else None
            hidden = next(states) if row.params.keep_hidden else None
            outputs.append(TokenOutput(token, logprob, rank, alternatives, logits, hidden))
        return outputs


class DeviceStep:
    """A step's results, on their way back from the device."""

    def __init__(
        self,
        device: torch.device,
        tiles: Sequence[Answers],
        results: Sequence[list[torch.Tensor]],
        order: Sequence[int] | None = None,
    ) -> None:
        """`order` has each query's row, if the rows were not computed in the queries' order."""
        self._device = device
        self._tiles = tiles
        self._download = Download([tensor for tensors in results for tensor in tensors])
        self._order = order

    def collect(self) -> list[TokenOutput]:
        with working_on(self._device):
            arrays = self._download.wait()
        outputs = []
        for index, tile in enumerate(self._tiles):
            outputs += tile.read(arrays[index * _RESULTS : (index + 1) * _RESULTS])
        return outputs if self._order is None else [outputs[row] for row in self._order]
