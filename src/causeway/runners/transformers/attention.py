"""Paged attention, which lets a ragged batch pass through transformers' code as a single row."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import AttentionInterface

from causeway.base.errors import UnsupportedError
from causeway.checkpoint.config import SLIDING
from causeway.runners.base import BLOCK
from causeway.runners.gpu.operations import REFERENCE, Operations
from causeway.runners.torch.attention import Scoring
from causeway.runners.torch.layout import Layout

IMPLEMENTATION = "causeway"
_WITH_MASKS = "causeway_with_masks"
_BOOKKEEPING = {"position_ids", "cache_position"}  # tensors that attention is handed but ignores


class PagedAttention:
    """A model's keys and values. Each layer's are allocated on first use, where that layer runs."""

    def __init__(self, blocks: int, run: Operations = REFERENCE, per_key: int = 1) -> None:
        """`per_key` is how many query heads share a key head, which Triton's tiles depend on."""
        self.run = run
        self._per_key = per_key
        self.shapes: set[tuple[int, int, int, int]] = set()  # heads, key heads, their two sizes
        self._slots = blocks * BLOCK
        self._pools: list[tuple[torch.Tensor, torch.Tensor]] = []  # each [slots, heads, size]
        self._layout: Layout | None = None
        self.layers_run = 0
        # Each layer's, learnt from the masks of the first call. Making masks waits for the device.
        self.windows: list[int | None] = []

    @property
    def implementation(self) -> str:
        return IMPLEMENTATION if self.windows else _WITH_MASKS

    def resized(self, blocks: int) -> "PagedAttention":
        larger = PagedAttention(blocks, self.run, self._per_key)
        larger.windows = self.windows
        return larger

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
        if self.layers_run == len(self.windows):
            self.windows.append(window)
        window = self.windows[self.layers_run]
        pools = self._pools[self.layers_run]
        self.shapes.add((query.shape[1], key.shape[1], key.shape[2], value.shape[2]))
        self.layers_run += 1
        written = self._layout.places.to(key.device)
        for pool, new in zip(pools, (key, value), strict=True):
            pool.index_copy_(0, written, new)

        attention = self.run.attention
        return attention(
            query.contiguous(), *pools, self._layout, Scoring(scale, window or 0, cap or 0.0)
        )

    def tile_tokens(self) -> int | None:
        return self.run.tile_tokens(self._per_key, 256)


@dataclass(frozen=True)
class _Mask:
    """Stands in for the mask that a model asks transformers for."""

    window: int | None


def _mask(local_size: int | None = None, **_: Any) -> _Mask:
    return _Mask(local_size)


def _window(module: Any, mask: Any, arguments: dict[str, Any]) -> int | None:
    """Return the window of the layer's mask. Transformers 4 makes none, so its config decides."""
    if isinstance(mask, _Mask):
        return mask.window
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
    attention_mask: Any = None,
    **arguments: Any,
) -> tuple[torch.Tensor, None]:
    """The cache comes by way of the module, since some models pass no arguments down to here."""
    for name, given in arguments.items():
        if isinstance(given, torch.Tensor) and name not in _BOOKKEEPING:
            raise UnsupportedError(f"its attention takes {name}")
    result = module.paged_attention.attend(
        *(x[0].transpose(0, 1) for x in (query, key, value)),
        arguments.get("scaling") or query.shape[-1] ** -0.5,
        _window(module, attention_mask, arguments),
        arguments.get("softcap"),
    )
    return result[None], None


AttentionInterface.register(IMPLEMENTATION, _interface)
AttentionInterface.register(_WITH_MASKS, _interface)
if hasattr(transformers, "AttentionMaskInterface"):
    transformers.AttentionMaskInterface.register(_WITH_MASKS, _mask)
