"""The GPU's interpreter of a `Program`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from causeway.models.model import Model
from causeway.models.program import AddNorm, Attend, Embed, Linear, Operation, Register, Rope
from causeway.runners.gpu.operations import Operations
from causeway.runners.gpu.quantization import Quantized
from causeway.runners.gpu.tensors import AttentionLayer, LinearWeights, Loader
from causeway.runners.torch.layout import Layout


class Network:
    """A program with its weights, and the KV cache of each of its layers."""

    def __init__(self, model: Model, loader: Loader) -> None:
        self.program = model.program
        self.device = loader.device
        self.dtype = loader.dtype
        self._operations = [(op, self._load(op, loader)) for op in self.program.operations]
        self._head = loader.linear(self.program.head)
        self.layers = [held for op, held in self._operations if isinstance(op, Attend)]
        ropes = {op.rope for op, _ in self._operations if isinstance(op, Attend) and op.rope}
        self._frequencies = {r: torch.tensor(r.frequencies, device=self.device) for r in ropes}

    def _load(self, op: Operation, loader: Loader) -> Any:
        match op:
            case Embed():
                return loader.table(op)
            case Linear():
                return loader.linear(op)
            case Attend():
                return loader.attention(op)
            case AddNorm():
                return loader.norm(op.norm, self.program.shape.width)

    def resize_cache(self, blocks: int) -> None:
        for layer in self.layers:
            layer.resize(blocks)

    def share_cache(self, other: "Network") -> None:
        for layer, theirs in zip(self.layers, other.layers, strict=True):
            layer.keys = theirs.keys
            layer.values = theirs.values

    def hidden_states(self, run: Operations, layout: Layout, adapters: Tensor) -> Tensor:
        """Of the output rows, after the last norm: [outputs, width]. `adapters` is by slot.

        Operations form a chain, so `x` is always the last one's result. What is due to the float32
        residual stream is added by the norm that next reads it.
        """
        shape = (len(layout.tokens), self.program.shape.width)
        residual = x = torch.zeros(shape, device=self.device)
        rotations = {rope: self._rotation(rope, layout.positions) for rope in self._frequencies}
        adapters = adapters[layout.slots]
        for op, held in self._operations:
            match op:
                case Embed():
                    index = layout.positions if op.by_position else layout.tokens
                    rows = held.rows(index) if isinstance(held, Quantized) else held[index]
                    x = x.add(rows, alpha=op.scale)
                case Linear():
                    if op.source == Register.HIDDEN:
                        x = run.add_norm(x, residual, held.norm, self.dtype)
                    x = _linear(run, x, held, adapters)
                    if op.activation != "NONE":
                        x = run.activate(x, op.activation, op.gated)
                case Attend():
                    x = _attend(run, x, op, held, rotations[op.rope] if op.rope else None, layout)
                    if held is self.layers[-1] and layout.outputs is not None:
                        x, residual, adapters = (t[layout.outputs] for t in (x, residual, adapters))
                        if not len(x):
                            return residual.to(self.dtype)
                case AddNorm():
                    x = run.add_norm(x, None, held, torch.float32)
        return run.add_norm(x, residual, self._head.norm, self.dtype)

    def logits(self, run: Operations, hidden: Tensor, adapters: Tensor) -> Tensor:
        """In float32. `adapters` is by row."""
        logits = _linear(run, hidden, self._head, adapters).float()
        cap = self.program.head.cap
        return (logits / cap).tanh_().mul_(cap) if cap else logits

    def _rotation(self, rope: Rope, positions: Tensor) -> Tensor:
        angles = positions[:, None] * self._frequencies[rope]
        cos = angles.cos()
        sin = angles.sin()
        return (torch.cat([cos, cos, -sin, sin], 1) * rope.scale).view(len(positions), 2, -1)


def _linear(run: Operations, x: Tensor, weights: LinearWeights, adapters: Tensor) -> Tensor:
    if isinstance(weights.matrix, Quantized):
        result = run.quantized_linear(x, weights.matrix, weights.bias)
    else:
        result = functional.linear(x, weights.matrix, weights.bias)
    if low_rank := weights.low_rank:
        ranks = functional.linear(x, low_rank.down)
        if low_rank.owners is not None:
            ranks.masked_fill_(adapters[:, None] != low_rank.owners, 0)
        result.addmm_(ranks, low_rank.up.T)
    return result


def _attend(
    run: Operations,
    qkv: Tensor,
    op: Attend,
    layer: AttentionLayer,
    rotation: Tensor | None,
    layout: Layout,
) -> Tensor:
    query = run.rope_and_store(qkv, layer, rotation, layout.places)
    attended = run.attention(query, layer.keys, layer.values, layout, op.scale, op.window, op.cap)
    return attended.flatten(1)
