"""The frequencies of rotary embeddings, for each kind of scaling.

They are computed in float32, as in training: at position 8,000 the last bit of one already shows.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from causeway.base.errors import LoadError, UnsupportedError
from causeway.models.program import Rope
from causeway.models.settings import Settings

Floats = NDArray[np.float32]
ORIGINAL = "original_max_position_embeddings"
# llama.cpp's converters and some trainers leave these. A family reads the last two, if it has them.
_IGNORED = ("attn_factor", "finetuned", "mrope_section", "mrope_interleaved")


def read_rope(settings: Settings, head_size: int, context: int) -> Rope:
    settings.assume(rope_theta=10_000.0)
    scaling = settings.get("rope_scaling")
    if scaling and (original := settings.get(ORIGINAL)):  # it overrules the scaling's own
        scaling = {**scaling, ORIGINAL: original}
    size = int(head_size * settings.number("partial_rotary_factor", 1))
    if size % 2 or not 0 < size <= head_size:
        raise UnsupportedError(f"its RoPE turns {size} of a head's dimensions")
    return make_rope(settings.number("rope_theta"), size, scaling, context)


def make_rope(
    theta: float, size: int, scaling: Mapping[str, Any] | None = None, context: int = 0
) -> Rope:
    """Return the rotation of a head's first `size` dimensions."""
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    periods = (theta ** exponents.astype(np.float64)).astype(np.float32)
    frequencies: Floats = np.reciprocal(periods)
    unread = {
        key: value
        for key, value in (scaling or {}).items()
        if value is not None and key not in _IGNORED
    }
    kind = unread.pop("rope_type", unread.pop("type", "default"))
    original = unread.pop(ORIGINAL, context)
    scale = 1.0
    long: tuple[float, ...] = ()
    try:
        if kind == "linear":
            frequencies = frequencies / unread.pop("factor")
        elif kind == "proportional":  # only the fastest pairs turn
            turning = int(unread.pop("partial_rotary_factor", 1) * size // 2)
            frequencies = frequencies / unread.pop("factor", 1)
            frequencies[turning:] = 0
        elif kind == "llama3":
            frequencies = _llama3(frequencies, original, unread)
        elif kind == "yarn":
            frequencies, scale = _yarn(frequencies, theta, original, context, unread)
        elif kind in ("longrope", "su"):
            frequencies, stretched, scale = _longrope(periods, original, context, unread)
            long = tuple(stretched.tolist())
        elif kind != "default":
            raise UnsupportedError(f"its RoPE scaling is {kind!r}")
    except KeyError as key:
        raise LoadError(f"{kind} RoPE scaling in config.json lacks {key}: add it") from None
    if unread:
        raise UnsupportedError(f"its RoPE scaling sets {', '.join(unread)}")
    return Rope(tuple(frequencies.tolist()), scale, long, original if long else None)


def _longrope(
    periods: Floats, original: int, context: int, unread: dict[str, Any]
) -> tuple[Floats, Floats, float]:
    """Return the frequencies of short and of long sequences, and the attention factor."""
    short, long = (np.array(unread.pop(f"{key}_factor"), np.float32) for key in ("short", "long"))
    if not short.shape == long.shape == periods.shape:
        raise LoadError(f"LongRoPE's factors in config.json must be lists of {len(periods)}")
    factor = max(1, unread.pop("factor", context / original))
    scale = unread.pop("attention_factor", math.sqrt(1 + math.log(factor, original)))
    return np.reciprocal(short * periods), np.reciprocal(long * periods), scale


def _blend(frequencies: Floats, factor: float, kept: Floats) -> Floats:
    """Keep each frequency where `kept` is 1, and divide it by `factor` where `kept` is 0."""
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
