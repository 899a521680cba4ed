"""Paged attention, which lets a ragged batch pass through transformers' code as a single row."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from causeway.base.errors import UnsupportedError
from causeway.checkpoint.config import SLIDING
from causeway.runners.base import BLOCK, Chunk
from causeway.runners.torch.slots import Slots
from causeway.runners.torch.transfer import Upload

IMPLEMENTATION = "causeway"
_BOOKKEEPING = {"position_ids", "cache_position"}  # tensors that attention is handed but ignores


class _Group:
    """Chunks of one length, which attend in one call: all the decodes, or a piece of a prompt."""

    def __init__(self, slots: Slots, chunks: dict[int, Chunk], upload: Upload) -> None:
        """`chunks` are keyed by their first row in the batch."""
        listed = list(chunks.values())
        self.count = len(listed)
        self.length = len(listed[0].tokens)
        self._reach = max(chunk.start for chunk in listed) + self.length
        self._ragged = self.length > 1 or len({chunk.start for chunk in listed}) > 1
        width = -(-self._reach // BLOCK)
        self._rows = upload.ints(np.add.outer(list(chunks), range(self.length)).ravel())
        self._starts = upload.ints([[chunk.start] for chunk in listed])
        self._tables = upload.ints([(slots[c.slot].blocks + [0] * width)[:width] for c in listed])
        self._views: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def view(self, like: torch.Tensor, window: int | None, group: int) -> tuple[Any, ...]:
        """Rows [count * length], slots [count * reach] and mask, made once for all like layers."""
        key = (like.device, like.dtype, window, group)
        if key not in self._views:
            starts = self._starts.tensor.to(like.device)
            tables = self._tables.tensor.to(like.device)
            seen = torch.arange(self._reach, device=like.device)
            # Padding reads the sequence's own first slot. A stale one might hold NaN.
            at = seen * (seen < starts + self.length)
            slots = tables.gather(1, at // BLOCK) * BLOCK + at % BLOCK
            mask = None
            if self._ragged or (window and window < self._reach):
                age = (starts + seen[: self.length])[:, None, :, None] - seen
                hidden = (age < 0) | (age >= (window or self._reach))
                mask = like.new_zeros(hidden.shape).masked_fill(hidden, -math.inf)
                mask = mask.repeat(1, 1, group, 1)  # [count, 1, group * length, reach]
            self._views[key] = self._rows.tensor.to(like.device), slots.flatten(), mask
        return self._views[key]


class Layout:
    """Where a batch's tokens come from and go to."""

    def __init__(self, slots: Slots, chunks: Sequence[Chunk], upload: Upload) -> None:
        ends = list(accumulate(len(chunk.tokens) for chunk in chunks))
        placed = {end - len(c.tokens): c for c, end in zip(chunks, ends, strict=True)}
        places = [(c, at) for c in chunks for at in range(c.start, c.start + len(c.tokens))]
        self.tokens = upload.ints([[token for chunk in chunks for token in chunk.tokens]])
        self.positions = upload.ints([[at for _, at in places]])
        self.slots = upload.ints(
            [slots[c.slot].blocks[at // BLOCK] * BLOCK + at % BLOCK for c, at in places]
        )
        asked = (range(end - len(c.queries), end) for c, end in zip(chunks, ends, strict=True))
        self.outputs = upload.ints([row for rows in asked for row in rows])
        decodes = {row: chunk for row, chunk in placed.items() if len(chunk.tokens) == 1}
        prompts = [{row: chunk} for row, chunk in placed.items() if len(chunk.tokens) > 1]
        self.groups = [_Group(slots, members, upload) for members in (decodes, *prompts) if members]


class PagedAttention:
    """A model's keys and values. Each layer's are allocated on first use, where that layer runs."""

    def __init__(self, blocks: int) -> None:
        self._slots = blocks * BLOCK
        self._pools: list[tuple[torch.Tensor, torch.Tensor]] = []  # each [slots, heads, size]
        self._layout: Layout | None = None
        self.layers_run = 0

    def begin(self, layout: Layout) -> None:
        self._layout = layout
        self.layers_run = 0

    def block_bytes(self) -> dict[torch.device, int]:
        sizes: dict[torch.device, int] = {}
        for pool in (pool for pair in self._pools for pool in pair):
            sizes[pool.device] = sizes.get(pool.device, 0) + pool[:BLOCK].nbytes
        return sizes

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
        window: int | None,
        cap: float | None,
    ) -> torch.Tensor:
        """query, key, value: [tokens, heads, size]. The result has the shape of the queries."""
        assert self._layout is not None
        if self.layers_run == len(self._pools):
            keys, values = (x.new_empty(self._slots, *x.shape[1:]) for x in (key, value))
            self._pools.append((keys, values))
        pools = self._pools[self.layers_run]
        self.layers_run += 1
        written = self._layout.slots.tensor.to(key.device)
        for pool, new in zip(pools, (key, value), strict=True):
            pool.index_copy_(0, written, new)

        heads = key.shape[1]
        group = query.shape[1] // key.shape[1]
        result = query.new_empty(*query.shape[:2], value.shape[2])
        for part in self._layout.groups:
            rows, slots, mask = part.view(query, window, group)
            alone = len(self._layout.groups) == 1
            # The queries of a key head stand in for positions, so keys are never repeated.
            q = (query if alone else query[rows]).reshape(part.count, part.length, heads, group, -1)
            q = q.permute(0, 2, 3, 1, 4).flatten(2, 3)
            k, v = (
                p.index_select(0, slots).unflatten(0, (part.count, -1)).transpose(1, 2)
                for p in pools
            )
            blend: torch.Tensor = _attention(q, k, v, mask, scale, cap).unflatten(
                2, (group, part.length)
            )
            blend = torch.permute(blend, (0, 3, 1, 2, 4)).reshape(-1, *result.shape[1:])
            if alone:
                return blend
            result[rows] = blend
        return result


def _attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float,
    cap: float | None,
) -> torch.Tensor:
    if not cap:
        return scaled_dot_product_attention(q, k, v, mask, scale=scale)
    scores = (q @ k.transpose(2, 3) * (scale / cap)).tanh() * cap
    return (scores if mask is None else scores + mask).float().softmax(-1).to(v.dtype) @ v


def _window(module: Any, arguments: dict[str, Any]) -> int | None:
    """Some models tell attention their window. The others leave it to a mask, which we replace."""
    window: int | None = arguments.get("sliding_window")
    config = getattr(module, "config", None)
    if "sliding_window" in arguments or not getattr(config, "use_sliding_window", True):
        return window
    kinds = getattr(config, "layer_types", None)
    slides = not kinds or kinds[module.layer_idx] == SLIDING
    return getattr(config, "sliding_window", None) if slides else None


def _interface(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    **arguments: Any,
) -> tuple[torch.Tensor, None]:
    """The cache comes by way of the module, since some models pass no arguments down to here."""
    for name, given in arguments.items():
        if isinstance(given, torch.Tensor) and name not in _BOOKKEEPING:
            raise UnsupportedError(f"its attention takes {name}")
    result = module.paged_attention.attend(
        *(x[0].transpose(0, 1) for x in (query, key, value)),
        arguments.get("scaling") or query.shape[-1] ** -0.5,
        _window(module, arguments),
        arguments.get("softcap"),
    )
    return result[None], None


AttentionInterface.register(IMPLEMENTATION, _interface)
