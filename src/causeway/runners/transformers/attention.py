"""Paged attention, which lets a ragged batch pass through transformers' code as a single row."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import AttentionInterface

from causeway.base.errors import UnsupportedError
from causeway.checkpoint.config import SLIDING
from causeway.runners.torch.attention import Scoring
from causeway.runners.transformers.layers import RUNNING

IMPLEMENTATION = "causeway"
_HAS_MASKS = hasattr(transformers, "AttentionMaskInterface")
_KNOWN = {"position_ids", "cache_position", "s_aux"}  # of the tensors that attention is handed


@dataclass(frozen=True)
class _Mask:
    """Stands in for the mask that a model asks transformers for."""

    window: int
    is_chunked: bool

    def __getitem__(self, rows: Any) -> "_Mask":
        return self


def _mask(
    local_size: int | None = None, use_vmap: bool = False, config: Any = None, **_: Any
) -> _Mask:
    if use_vmap:
        raise UnsupportedError("it adds a mask of its own")
    is_chunked = bool(local_size) and local_size == getattr(config, "attention_chunk_size", None)
    return _Mask(local_size or 0, is_chunked)


def _window(module: Any, mask: Any, arguments: dict[str, Any]) -> _Mask:
    """Return the layer's mask. Transformers 4 asks for none, so there the config decides."""
    config = getattr(module, "config", None)
    if isinstance(mask, _Mask):
        return mask
    if (_HAS_MASKS and mask is not None) or getattr(config, "attention_chunk_size", None):
        raise UnsupportedError("it makes a mask of its own")
    if "sliding_window" in arguments or not getattr(config, "use_sliding_window", True):
        return _Mask(arguments.get("sliding_window") or 0, False)
    kinds = getattr(config, "layer_types", None)
    slides = not kinds or kinds[module.layer_idx] == SLIDING
    return _Mask((slides and getattr(config, "sliding_window", None)) or 0, False)


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    **arguments: Any,
) -> tuple[torch.Tensor, None]:
    def scoring() -> Scoring:
        for name, given in arguments.items():
            if isinstance(given, torch.Tensor) and name not in _KNOWN:
                raise UnsupportedError(f"its attention takes {name}")
        mask, sinks = _window(module, attention_mask, arguments), arguments.get("s_aux")
        return Scoring(
            arguments.get("scaling") or query.shape[-1] ** -0.5,
            mask.window,
            arguments.get("softcap") or 0.0,
            None if sinks is None else sinks.float(),
            mask.is_chunked,
        )

    layers = RUNNING.get()
    assert layers is not None
    qkv = [x[0].transpose(0, 1) for x in (query, key, value)]
    return layers.attend(qkv, key, scoring)[None], None


AttentionInterface.register(IMPLEMENTATION, _attend)
if _HAS_MASKS:
    transformers.AttentionMaskInterface.register(IMPLEMENTATION, _mask)
