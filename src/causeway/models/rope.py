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
    original, scale = unread.pop(_ORIGINAL, shape.context), 1.0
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
    """Slow each frequency down by `factor`, but for the share of it that is `kept`."""
    kept = kept.clip(0, 1)
    return np.asarray(frequencies / factor * (1 - kept) + frequencies * kept, np.float32)


def _llama3(frequencies: Floats, original: int, unread: dict[str, Any]) -> Floats:
    few, many = unread.pop("low_freq_factor"), unread.pop("high_freq_factor")
    turns = original * frequencies / (2 * math.pi)
    return _blend(frequencies, unread.pop("factor"), (turns - few) / (many - few))


def _yarn(
    frequencies: Floats, theta: float, original: int, context: int, unread: dict[str, Any]
) -> tuple[Floats, float]:
    factor = unread.pop("factor", context / original)
    pairs = len(frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (2 * math.pi * times), theta)

    def attention_factor(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(factor, 1))

    fast = pair_that_turns(unread.pop("beta_fast", 32))
    slow = pair_that_turns(unread.pop("beta_slow", 1))
    if unread.pop("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
    kept = 1 - (np.arange(pairs, dtype=np.float32) - fast) / (slow - fast or 0.001)
    above, below = unread.pop("mscale", 0), unread.pop("mscale_all_dim", 0)
    scale = (
        attention_factor(above) / attention_factor(below)
        if above and below
        else attention_factor(1)
    )
    return _blend(frequencies, factor, kept), unread.pop("attention_factor", scale)
