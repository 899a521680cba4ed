"""Drawing a token by Gumbel-max, with the same noise as `csrc/sampler.cpp`."""

from torch import Tensor

_WORD = 2**32 - 1


def draw(weights: Tensor, tokens: Tensor, keys: Tensor) -> Tensor:
    """Return each row's chosen index. weights, tokens: [rows, candidates]. keys: [rows, 2]."""
    x = tokens
    for part in (keys & _WORD).split(1, dim=1):
        x = x ^ part
        x = (x ^ x >> 16) * 0x21F0AAAD & _WORD
        x = (x ^ x >> 15) * 0x735A2D97 & _WORD
        x ^= x >> 15
    uniform = (((x >> 1).float() + 0.5) * 2**-31).clamp_(max=1 - 2**-24)
    return (weights / uniform.neg_().log1p_().neg_()).argmax(1)
