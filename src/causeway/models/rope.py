"""The frequencies of rotary embeddings, for each kind of scaling.

They are computed in float32, as in training: at position 8,000 the last bit of one already shows.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from causeway.base.errors import LoadError, UnsupportedError
from causeway.models.program import Rope, Shape

Floats = NDArray[np.float32]
_ORIGINAL = "original_max_position_embeddings"


def make_rope(theta: float, scaling: Mapping[str, Any] | None, shape: Shape) -> Rope:
    exponents = np.arange(0, shape.head_size, 2, dtype=np.float32) / np.float32(shape.head_size)
    frequencies: Floats = np.reciprocal((theta ** exponents.astype(np.float64)).astype(np.float32))
    unread = {key: value for key, value in (scaling or {}).items() if value is not None}
    kind = unread.pop("rope_type", unread.pop("type", "default"))
    original = unread.pop(_ORIGINAL, shape.context)
    scale = 1.0
    try:
        if kind == "linear":
            frequencies = frequencies / unread.pop("factor")
        elif kind == "llama3":
            frequencies = _llama3(frequencies, original, unread)
        elif kind == "yarn":
            frequencies, scale = _yarn(frequencies, theta, original, shape.context, unread)
        elif kind != "default":
            raise UnsupportedError(f"its RoPE scaling is {kind!r}")
    except KeyError as key:
        raise LoadError(f"{kind} RoPE scaling in config.json lacks {key}: add it") from None
    if unread:
        raise UnsupportedError(f"its RoPE scaling sets {', '.join(unread)}")
    return Rope(tuple(frequencies.tolist()), scale)


def _blend(frequencies: Floats, factor: float, kept: Floats) -> Floats:
    """Each frequency as it is where `kept` is 1, and divided by `factor` where it is 0."""
    kept = kept.clip(0, 1)
    return np.asarray(frequencies / factor * (1 - kept) + frequencies * kept, np.float32)


def _llama3(frequencies: Floats, original: int, unread: dict[str, Any]) -> Floats:
    low_freq_factor = unread.pop("low_freq_factor")
    high_freq_factor = unread.pop("high_freq_factor")
    turns = original * frequencies / (2 * math.pi)
    return _blend(
        frequencies,
        unread.pop("factor"),
        (turns - low_freq_factor) / (high_freq_factor - low_freq_factor),
    )


def _yarn(
    frequencies: Floats, theta: float, original: int, context: int, unread: dict[str, Any]
) -> tuple[Floats, float]:
    factor = unread.pop("factor", context / original)
    pairs = len(frequencies)

    def correction_dim(rotations: float) -> float:
        return pairs * math.log(original / (2 * math.pi * rotations), theta)

    def attention_factor(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    fast = correction_dim(unread.pop("beta_fast", 32))
    slow = correction_dim(unread.pop("beta_slow", 1))
    if unread.pop("truncate", True):
        fast = math.floor(fast)
        slow = math.ceil(slow)
    fast = max(fast, 0)
    slow = min(slow, 2 * pairs - 1)
    kept = 1 - (np.arange(pairs, dtype=np.float32) - fast) / (slow - fast or 0.001)
    mscale = unread.pop("mscale", 0)
    mscale_all_dim = unread.pop("mscale_all_dim", 0)
    scale = (
        attention_factor(mscale) / attention_factor(mscale_all_dim)
        if mscale and mscale_all_dim
        else attention_factor(1)
    )
    return _blend(frequencies, factor, kept), unread.pop("attention_factor", scale)
