"""Sampling and scoring on the device. Only the chosen tokens and their scores leave it.

Nothing here branches on a tensor's value, which would wait for the device.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from causeway.runners.base import NONE_ALLOWED, NOT_FINITE, Draw, Pick, Query
from causeway.runners.torch.transfer import Upload

_TIES = 32  # candidates beyond top_k, for those that tie with the last of it
_LARGEST = torch.finfo(torch.float32).max


def _kind(draw: Draw) -> tuple[bool, bool]:
    return draw.sampling.temperature == 0, draw.sampling.top_k == 0


class _Draws:
    """Draws of one kind: greedy, from the top k, or from the whole vocabulary."""

    def __init__(self, draws: dict[int, Draw], upload: Upload) -> None:
        self.rows = upload.ints(list(draws))
        listed = list(draws.values())
        options = self._options = [draw.sampling for draw in listed]
        self._greedy, self._whole = _kind(listed[0])
        repeated = [(row, token) for row, d in enumerate(listed) for token in set(d.repeated)]
        biased = [(row, token) for row, d in enumerate(listed) for token, _ in d.biases]
        self._repeated = upload.ints(np.reshape(repeated, (-1, 2)).T)
        self._biased = upload.ints(np.reshape(biased, (-1, 2)).T)
        self._biases = upload.floats([bias for draw in listed for _, bias in draw.biases])
        masks = {row: draw.allowed for row, draw in enumerate(listed) if draw.allowed}
        words = -(-max(map(len, masks.values()), default=0) // 4)
        self._masked = upload.ints(list(masks))
        self._masks = upload.ints(
            [np.frombuffer(mask.ljust(4 * words, b"\0"), "<i4") for mask in masks.values()]
        )
        self._top_k = upload.ints([[option.top_k] for option in options])
        self._numbers = upload.floats(
            [
                (o.repetition_penalty, o.temperature, o.top_p, o.min_p, o.typical_p, draw.uniform)
                for o, draw in zip(options, listed, strict=True)
            ]
        )

    def choose(self, all_logits: torch.Tensor) -> torch.Tensor:
        logits = all_logits[self.rows.tensor]
        penalty, *filters = self._numbers.tensor.split(1, dim=1)
        if self._repeated.array.size:
            rows, tokens = self._repeated.tensor
            seen, factor = logits[rows, tokens], penalty[rows, 0]
            logits[rows, tokens] = torch.where(seen < 0, seen * factor, seen / factor)
        if self._biased.array.size:
            logits.index_put_(tuple(self._biased.tensor), self._biases.tensor, accumulate=True)
        if self._masked.array.size:
            bits = (
                self._masks.tensor[..., None] >> torch.arange(32, device=logits.device) & 1
            ).flatten(1)
            bits = torch.nn.functional.pad(bits, (0, logits.shape[1] - bits.shape[1]))
            rows = self._masked.tensor
            logits[rows] = logits[rows].masked_fill(bits == 0, -math.inf)
        peak, chosen = logits.max(-1)
        if not self._greedy:
            chosen = self._sample(logits, *filters)
        return chosen.masked_fill(peak == -math.inf, NONE_ALLOWED)

    def _sample(self, logits: torch.Tensor, *filters: torch.Tensor) -> torch.Tensor:
        temperature, top_p, min_p, typical_p, uniform = filters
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

    def __init__(self, queries: Sequence[Query], upload: Upload) -> None:
        self._queries = queries
        self._given = upload.ints([query.token for query in queries])
        kinds: dict[tuple[bool, bool], dict[int, Draw]] = {}
        for row, query in enumerate(queries):
            if query.draw:
                kinds.setdefault(_kind(query.draw), {})[row] = query.draw
        self._draws = [_Draws(draws, upload) for draws in kinds.values()]
        wanted = [query.alternatives for query in queries if query.alternatives is not None]
        self._alternatives = max(wanted, default=None)
        self._kept = upload.ints([row for row, query in enumerate(queries) if query.keep_logits])

    def __len__(self) -> int:
        return len(self._queries)

    def compute(self, logits: torch.Tensor) -> list[torch.Tensor]:
        """Six tensors: tokens, their logprobs and ranks, alternatives and theirs, kept logits."""
        logits = logits.float()
        tokens = self._given.tensor.clone()
        for draws in self._draws:
            tokens[draws.rows.tensor] = draws.choose(logits)
        tokens = tokens.masked_fill(~logits.amax(1).isfinite(), NOT_FINITE)
        kept = logits[self._kept.tensor]
        if self._alternatives is None:
            return [tokens, *[tokens.new_zeros(len(tokens), size) for size in (1, 1, 0, 0)], kept]
        logprobs = logits.log_softmax(1)
        chosen = logprobs.gather(1, tokens.clamp(min=0)[:, None])
        best, others = logprobs.topk(min(self._alternatives, logits.shape[1]))
        return [tokens, chosen, (logprobs > chosen).sum(1, keepdim=True) + 1, others, best, kept]

    def read(self, arrays: Sequence[NDArray[Any]]) -> list[Pick]:
        kept, picks = iter(arrays[-1]), []
        rows = zip(self._queries, *(array.tolist() for array in arrays[:-1]), strict=True)
        for query, token, (logprob,), (rank,), others, best in rows:
            alternatives = list(zip(others, best, strict=True))[: query.alternatives or 0]
            logits = next(kept) if query.keep_logits else None
            picks.append(Pick(token, logprob, rank, alternatives, logits))
        return picks
