"""Each kernel in plain PyTorch: its specification, its test oracle and its fallback."""

import torch
from torch import Tensor
from torch.nn import functional

from causeway.runners.gpu.quantization import Quantized
from causeway.runners.gpu.tensors import AttentionLayer, NormWeights

_WIDENED_WEIGHTS = 2**24  # at a time


def add_norm(x: Tensor, residual: Tensor | None, norm: NormWeights, dtype: torch.dtype) -> Tensor:
    """Adds x to the float32 residual, if there is one, and normalises the sum."""
    x = x.float() if residual is None else residual.add_(x)
    if norm.bias is not None:
        return functional.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.epsilon).to(
            dtype
        )
    return (x * (x.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt() * norm.weight).to(dtype)


def rope_and_store(
    qkv: Tensor, layer: AttentionLayer, rotation: Tensor | None, places: Tensor
) -> Tensor:
    """Stores each row's key and value, and returns its query: [rows, heads, size].

    rotation: [rows, 2, size], the factors of each dimension and of the one that it rotates with.
    """
    _, key_heads, size = layer.keys.shape
    query, key, value = qkv.view(len(qkv), -1, size).split([layer.heads, key_heads, key_heads], 1)

    def prepared(x: Tensor, norm: NormWeights | None) -> Tensor:
        x = add_norm(x, None, norm, torch.float32) if norm else x
        if rotation is not None:
            rotary = layer.rotary or size
            partners = x[..., :rotary].roll(rotary // 2, 2)
            if rotary < size:
                partners = functional.pad(partners, (0, size - rotary))
            x = x * rotation[:, :1] + partners * rotation[:, 1:]
        return x.to(qkv.dtype)

    layer.keys[places] = prepared(key, layer.key_norm)
    layer.values[places] = value
    return prepared(query, layer.query_norm).contiguous()


def activate(x: Tensor, kind: str, gated: bool) -> Tensor:
    """If gated, the activated first half of each row multiplies its second half."""
    first, *second = x.float().chunk(1 + gated, 1)
    if kind.startswith("GELU"):
        result = functional.gelu(first, approximate="tanh" if kind == "GELU_TANH" else "none")
    else:
        result = functional.silu(first) if kind == "SILU" else first.relu()
    return (result * second[0] if gated else result).to(x.dtype)


def quantized_linear(x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    count = max(1, _WIDENED_WEIGHTS // weight.inputs)
    pieces = (slice(first, first + count) for first in range(0, len(weight.codes), count))
    result = torch.cat([x @ weight.rows(piece).to(x.dtype).T for piece in pieces], 1)
    return result if bias is None else result + bias
