"""Sampling and scoring on the device. Only the chosen tokens and their scores leave it.

Nothing here branches on a tensor's value, which would wait for the device.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from causeway.runners.base import NONE_ALLOWED, NOT_FINITE, TokenOutput
from causeway.runners.torch.devices import working_on
from causeway.runners.torch.processors import Processors, Row
from causeway.runners.torch.slots import Slots
from causeway.runners.torch.transfer import Download, Upload

LOGIT_ROWS = 128  # widened to float32 at a time
_RESULTS = 7  # tensors that `Answers.compute` returns
_TIES = 32  # candidates beyond top_k, for those that tie with the last of it
_LARGEST = torch.finfo(torch.float32).max


def _kind(row: Row) -> tuple[bool, bool]:
    return row.params.sampling.temperature == 0, row.params.sampling.top_k == 0


class _Draws:
    """Rows that are sampled in one way: greedily, from the top k, or from the whole vocabulary."""

    def __init__(self, slots: Slots, rows: dict[int, Row], upload: Upload) -> None:
        self.rows = upload.ints(list(rows))
        listed = list(rows.values())
        options = self._options = [row.params.sampling for row in listed]
        self._greedy, self._whole = _kind(listed[0])
        self._processors = Processors(slots, listed, upload)
        self._top_k = upload.ints([[option.top_k] for option in options])
        self._filters = upload.floats(
            [
                (o.temperature, o.top_p, o.min_p, o.typical_p, row.params.uniform(row.length))
                for o, row in zip(options, listed, strict=True)
            ]
        )

    def choose(self, all_logits: torch.Tensor) -> torch.Tensor:
        logits = all_logits[self.rows.tensor]
        self._processors.apply(logits)
        peak, chosen = logits.max(-1)
        if not self._greedy:
            chosen = self._sample(logits)
        return chosen.masked_fill(peak == -math.inf, NONE_ALLOWED)

    def _sample(self, logits: torch.Tensor) -> torch.Tensor:
        temperature, top_p, min_p, typical_p, uniform = self._filters.tensor.split(1, dim=1)
        size = logits.shape[1]
        width = size if self._whole else min(size, max(o.top_k for o in self._options) + _TIES)
        best, tokens = logits.topk(width)  # [rows, width], likeliest first
        surprise = ((best[:, :1] - best) / temperature).clamp(max=_LARGEST)
        weights = (-surprise).exp()
        if not self._whole:
            weights = weights * (best >= best.gather(1, self._top_k.tensor - 1))
        if any(option.top_p < 1 for option in self._options):
            weights = weights * _lowest_holding(top_p, surprise, surprise, weights)
        weights = weights * (weights >= min_p)
        if any(option.typical_p < 1 for option in self._options):
            mean = (weights * surprise).sum(1, keepdim=True) / weights.sum(1, keepdim=True)
            distance = (surprise - mean).abs()
            ordered, order = distance.sort()
            weights = weights * _lowest_holding(
                typical_p, distance, ordered, weights.gather(1, order)
            )
        held = weights.cumsum(1)
        passed = (held <= uniform * held[:, -1:]) & (held < held[:, -1:])
        return tokens.gather(1, passed.sum(1, keepdim=True))[:, 0]


def _lowest_holding(
    share: torch.Tensor, keys: torch.Tensor, ordered: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """Which keys are among the lowest that hold `share` of the mass. `weights` follow `ordered`."""
    held = weights.cumsum(1)
    last = ((held < share * held[:, -1:]) | (held == 0)).sum(1, keepdim=True)
    return (keys <= ordered.gather(1, last.clamp(max=keys.shape[1] - 1))) | (share >= 1)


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
