"""Paged attention in plain PyTorch: the Triton kernel's reference, and its fallback."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from causeway.runners.base import BLOCK
from causeway.runners.torch.layout import Group, Layout

# Not cuDNN, which plans anew for each shape, and so for each token.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Scoring(NamedTuple):
    """How a layer scores a key, and which keys a query sees."""

    scale: float
    window: int = 0  # 0 sees the whole text
    cap: float = 0.0
    sinks: Tensor | None = None  # for each head, a score that has no value
    chunked: bool = False  # the window does not slide: the text is cut into windows


def attention(
    query: Tensor, keys: Tensor, values: Tensor, layout: Layout, scoring: Scoring
) -> Tensor:
    """query, result: [rows, heads, size]. keys, values: [places in the cache, key heads, size]."""
    key_heads = keys.shape[1]
    per_key = query.shape[1] // key_heads
    result = query.new_empty(*query.shape[:2], values.shape[2])
    for group in layout.groups:
        rows, places, mask = _view(group, layout, query, scoring, per_key)
        count, length = rows.shape
        # The queries of a key head stand in for positions, so keys are never repeated.
        q = query[rows].unflatten(2, (key_heads, per_key)).permute(0, 2, 3, 1, 4).flatten(2, 3)
        k, v = (
            cache.index_select(0, places).unflatten(0, (count, -1)).transpose(1, 2)
            for cache in (keys, values)
        )
        attended = _attend(q, k, v, mask, scoring).unflatten(2, (per_key, length))
        result[rows] = attended.permute(0, 3, 1, 2, 4).flatten(2, 3)
    return result


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    scale, _, cap, sinks, _ = scoring
    if not cap and sinks is None:
        with sdpa_kernel(_BACKENDS):
            return scaled_dot_product_attention(q, k, v, mask, scale=scale)
    scores = (q @ k.transpose(2, 3)).float() * scale
    scores = ((scores / cap).tanh() * cap if cap else scores) + mask
    if sinks is not None:
        by_query = sinks.view(k.shape[1], -1).repeat_interleave(
            q.shape[1] * q.shape[2] // len(sinks), 1
        )
        scores = torch.cat([scores, by_query[None, :, :, None].expand(len(q), -1, -1, 1)], 3)
    return scores.softmax(3)[..., : k.shape[2]].to(v.dtype) @ v


def _view(
    group: Group, layout: Layout, like: Tensor, scoring: Scoring, per_key: int
) -> tuple[Tensor, ...]:
    """Return rows, the places of their keys, and a mask [sequences, 1, per_key * tokens, reach]."""
    window = scoring.window
    key = (like.device, like.dtype, window, scoring.chunked, per_key)
    if key not in group.views:
        positions = layout.positions[group.rows]
        ahead = layout.ahead(window > 0)
        last = positions if ahead is None else positions + ahead[group.rows]
        seen = torch.arange(group.reach, device=positions.device)
        # What no row sees is read from a key that one does. A stale key might hold NaN.
        oldest = (positions[:, :1] + 1 - (window or group.reach)).clamp(min=0)
        at = seen.clamp(oldest, last[:, -1:])
        blocks = layout.block_table[layout.slots[group.rows[:, :1]], at // BLOCK]
        places = blocks.long() * BLOCK + at % BLOCK
        age = positions[:, None, :, None] - seen
        span = (
            positions[:, None, :, None] % window + 1 if scoring.chunked else window or group.reach
        )
        hidden = (seen > last[:, None, :, None]) | (age >= span)
        mask = torch.zeros_like(hidden, dtype=like.dtype).masked_fill(hidden, -math.inf)
        made = (group.rows, places.flatten(), mask.repeat(1, 1, per_key, 1))
        group.views[key] = tuple(tensor.to(like.device) for tensor in made)
    view: tuple[Tensor, ...] = group.views[key]
    return view
