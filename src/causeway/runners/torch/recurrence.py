"""Layers with a recurrent state, in plain PyTorch: the Triton kernels' reference, and fallback.

A layer's `states` are [cells, ...] in float32, with the cells that `runners/states.py` describes.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from causeway.runners.torch.layout import Layout


class Convolution(NamedTuple):
    weight: Tensor  # [taps, channels], in float32 like the bias
    bias: Tensor | None
    activation: str  # NONE or SILU


class DeltaRule(NamedTuple):
    """See `models.program.DeltaRule`. The states' shape gives its heads and their sizes."""

    key_heads: int
    # Without it, nothing is taken from the value and nothing is normalised, which is Mamba-2.
    corrects: bool = True
    # With these, gates come as the layer's b and a. Otherwise they are beta and the log of the
    # decay, which may have an entry for each row of the state.
    rates: Tensor | None = None
    time_bias: Tensor | None = None


# From a state and some of a chunk's rows, to the next state and those rows' outputs.
Advance = Callable[[Tensor, slice], tuple[Tensor, Tensor]]


def walk(states: Tensor, layout: Layout, advance: Advance) -> Tensor:
    """Run each chunk from its slot's state, and keep the states that it commits or copies."""
    outputs = []
    for (first_row, rows, committed, snapshot_at, cell), use in layout.segment_list:
        state = states[use.slot] if use.first else torch.zeros_like(states[0])
        stops = sorted({0, committed, max(0, snapshot_at), rows})
        for done, stop in pairwise(stops):
            if done == snapshot_at:
                states[cell] = state
            state, output = advance(state, slice(first_row + done, first_row + stop))
            outputs.append(output)
            if stop == committed:
                states[use.slot] = state
    return torch.cat(outputs)


def convolve(x: Tensor, layer: Convolution, states: Tensor, layout: Layout) -> Tensor:
    """x: [rows, channels]. states: [cells, taps - 1, channels], the oldest input first."""

    def advance(state: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([state, x[rows].float()])
        windows = inputs.unfold(0, len(layer.weight), 1)
        return inputs[-len(state) :], (windows * layer.weight.T).sum(2)

    y = walk(states, layout, advance)
    y = y if layer.bias is None else y + layer.bias
    return (functional.silu(y) if layer.activation == "SILU" else y).to(x.dtype)


def delta_rule(
    x: Tensor, gates: Tensor, layer: DeltaRule, states: Tensor, layout: Layout
) -> Tensor:
    """x: [rows, queries then keys then values]. states: [cells, heads, key size, value size]."""
    _, heads, key_size, value_size = states.shape
    keys = layer.key_heads * key_size
    *pair, value = x.float().split([keys, keys, heads * value_size], 1)
    query, key = (
        one.view(len(x), -1, key_size).repeat_interleave(heads // layer.key_heads, 1)
        for one in pair
    )
    value = value.view(len(x), heads, 1, value_size)
    beta, decay = gates[:, :heads].float(), gates[:, heads:].float()
    if layer.rates is not None and layer.time_bias is not None:
        beta, decay = beta.sigmoid(), layer.rates * functional.softplus(decay + layer.time_bias)
    decay = decay.exp().view(len(x), heads, -1, 1)
    if layer.corrects:
        query, key = (
            one * (one.square().sum(2, keepdim=True) + 1e-6).rsqrt() for one in (query, key)
        )
        query = query * key_size**-0.5

    def advance(state: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        outputs = []
        for row in range(rows.start, rows.stop):
            state = state * decay[row]
            change = value[row] - key[row, :, None] @ state if layer.corrects else value[row]
            state.addcmul_(key[row, :, :, None], change * beta[row, :, None, None])
            outputs.append((query[row, :, None] @ state).flatten())
        return state, torch.stack(outputs)

    return walk(states, layout, advance).to(x.dtype)
