"""Each kernel in plain PyTorch: its specification, its test oracle and its fallback."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from causeway.runners.gpu.quantization import Quantized
from causeway.runners.gpu.tensors import AttentionLayer, Matrix, NormWeights, Router

_WIDENED_WEIGHTS = 2**24  # at a time
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda x: x,
    "SILU": functional.silu,
    "GELU": functional.gelu,
    "GELU_TANH": partial(functional.gelu, approximate="tanh"),
    "RELU": torch.relu,
    "SIGMOID": torch.sigmoid,
    "CLAMPED_SWIGLU": lambda x: x.clamp(max=7) * (1.702 * x.clamp(max=7)).sigmoid(),
}


def add_norm(x: Tensor, residual: Tensor | None, norm: NormWeights, dtype: torch.dtype) -> Tensor:
    """Add x to the float32 residual, if there is one, and normalise the sum."""
    x = x.float() if residual is None else residual.add_(x)
    if norm.bias is not None:
        return functional.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.epsilon).to(
            dtype
        )
    return (x * (x.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt() * norm.weight).to(dtype)


def rope_and_store(
    qkv: Tensor, layer: AttentionLayer, rotation: Tensor | None, places: Tensor
) -> Tensor:
    """Store each row's key and value, and return its query: [rows, heads, size].

    rotation: [rows, 2, size], the factors of each dimension and of the one that it rotates with.
    """
    _, key_heads, size = layer.keys.shape
    heads = [layer.heads, *[key_heads * layer.stores] * 2]
    query, key, value = qkv.view(len(qkv), -1, size).split(heads, 1)

    def prepared(x: Tensor, norm: NormWeights | None) -> Tensor:
        x = add_norm(x, None, norm, torch.float32) if norm else x
        if rotation is not None:
            rotary = layer.rotary or size
            partners = x[..., :rotary].roll(rotary // 2, 2)
            if rotary < size:
                partners = functional.pad(partners, (0, size - rotary))
            x = x * rotation[:, :1] + partners * rotation[:, 1:]
        return x.to(qkv.dtype)

    if layer.stores:
        layer.keys[places] = prepared(key, layer.key_norm)
        layer.values[places] = (
            add_norm(value, None, layer.value_norm, qkv.dtype) if layer.value_norm else value
        )
    return prepared(query, layer.query_norm).contiguous()


def activate(x: Tensor, kind: str, gated: bool) -> Tensor:
    """If gated, the activated first half of each row multiplies its second half."""
    first, *second = x.float().chunk(1 + gated, 1)
    result = _ACTIVATIONS[kind](first)
    if gated:
        result = result * (second[0].clamp(-7, 7) + 1 if kind == "CLAMPED_SWIGLU" else second[0])
    return result.to(x.dtype)


def elementwise(
    x: Tensor,
    norm: NormWeights | None,
    gate: Tensor | None,
    kind: str,
    scale: float,
    dtype: torch.dtype,
) -> Tensor:
    """Return scale * norm(x) * activation(gate). The norm is of each run of its own width."""
    x = x.float()
    if norm:
        x = add_norm(x.unflatten(1, (-1, len(norm.weight))), None, norm, x.dtype).flatten(1)
    return (x * scale if gate is None else x * scale * _ACTIVATIONS[kind](gate.float())).to(dtype)


def quantized_linear(x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    count = max(1, _WIDENED_WEIGHTS // weight.inputs)
    pieces = (slice(first, first + count) for first in range(0, len(weight.codes), count))
    result = torch.cat([x @ weight.rows(piece).to(x.dtype).T for piece in pieces], 1)
    return result if bias is None else result + bias


def route(scores: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    """Return the experts that each row chooses, and their weights: both [rows, chosen]."""
    weights = scores.sigmoid() if router.sigmoid else scores.softmax(1)
    experts = (weights + router.preferences if router.sigmoid else scores).topk(router.chosen)[1]
    weights = weights.gather(1, experts)
    if router.normalised:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-6 * router.sigmoid)
    return experts.int(), weights * router.scales[experts]


def list_pairs(experts: Tensor, count: int) -> Tensor:
    """Return [count, 1 + rows]: how many pairs chose each expert, and then their numbers."""
    chooses = experts.flatten() == torch.arange(count, device=experts.device)[:, None]
    pairs = chooses.byte().argsort(dim=1, descending=True, stable=True)[:, : len(experts)]
    return torch.cat([chooses.sum(1, keepdim=True), pairs], 1).int()


def grouped_linear(
    x: Tensor,
    lists: Tensor,
    pairs: int,
    matrix: Matrix,
    bias: Tensor | None,
    quantized_linear: Callable[..., Tensor] = quantized_linear,
) -> Tensor:
    """Multiply each pair by its expert's rows of a matrix. Pairs of a row may share a row of x."""
    outputs = len(matrix) // len(lists)
    linear: Any = quantized_linear if isinstance(matrix, Quantized) else functional.linear
    result = x.new_empty(pairs, outputs)
    for expert, count in enumerate(lists[:, 0].tolist()):
        if count:
            own = lists[expert, 1 : 1 + count]
            rows = slice(expert * outputs, (expert + 1) * outputs)
            result[own] = linear(
                x[own // (pairs // len(x))], matrix[rows], None if bias is None else bias[rows]
            )
    return result


def combine(pairs: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted sum of each row's pairs, in float32."""
    return (pairs.view(*weights.shape, -1) * weights[..., None]).sum(1)
