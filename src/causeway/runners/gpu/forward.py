"""The GPU's interpreter of a `Program`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from causeway.models.model import Model
from causeway.models.program import (
    AddNorm,
    Attend,
    Embed,
    Experts,
    Linear,
    Operation,
    Register,
    Rope,
)
from causeway.runners.gpu.operations import Operations
from causeway.runners.gpu.quantization import Quantized
from causeway.runners.gpu.tensors import (
    AttentionLayer,
    ExpertWeights,
    LinearWeights,
    Loader,
    NormWeights,
)
from causeway.runners.torch.layout import Layout
from causeway.runners.torch.slots import Slots


class Network:
    """A program with its weights, and the KV cache of each of its layers."""

    def __init__(self, model: Model, loader: Loader) -> None:
        self.program = model.program
        self.has_head = model.has_head
        self.device = loader.device
        self.dtype = loader.dtype
        self._operations = [(op, self._load(op, loader)) for op in self.program.operations]
        self._head = loader.linear(self.program.head)
        self.layers = [held for op, held in self._operations if isinstance(op, Attend)]
        ropes = {op.rope for op, _ in self._operations if isinstance(op, Attend) and op.rope}
        self._frequencies = {
            rope: [
                torch.tensor(one, device=self.device)
                for one in (rope.frequencies, rope.long_frequencies)
            ]
            for rope in ropes
        }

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
            case Experts():
                return loader.experts(op)

    def resize_cache(self, blocks: int) -> None:
        for layer in self.layers:
            layer.resize(blocks)

    def share_cache(self, other: "Network") -> None:
        for layer, theirs in zip(self.layers, other.layers, strict=True):
            layer.keys = theirs.keys
            layer.values = theirs.values

    def hidden_states(self, run: Operations, layout: Layout, slots: Slots) -> Tensor:
        """Of the output rows, after the last norm: [outputs, width].

        Operations form a chain, so `x` is always the last one's result. What is due to the float32
        residual stream is added by the norm that next reads it.
        """
        shape = (len(layout.tokens), self.program.shape.width)
        residual = x = torch.zeros(shape, device=self.device)
        rotations = {rope: self._rotation(rope, layout, slots) for rope in self._frequencies}
        adapters = slots.adapters[layout.slots]
        for op, held in self._operations:
            match op:
                case Embed():
                    index = layout.positions if op.by_position else layout.tokens
                    rows = held.rows(index) if isinstance(held, Quantized) else held[index]
                    x = x.add(rows, alpha=op.scale)
                case Linear():
                    if op.source == Register.HIDDEN:
                        x = self._read_stream(run, x, residual, held.norm)
                    x = _project(run, x, op, held, adapters)
                case Experts():
                    x = run.add_norm(x, residual, held.norm, self.dtype)
                    x = _mix(run, x, op, held, adapters)
                case Attend():
                    x = _attend(run, x, op, held, rotations[op.rope] if op.rope else None, layout)
                    if held is self.layers[-1] and layout.outputs is not None:
                        x, residual, adapters = (t[layout.outputs] for t in (x, residual, adapters))
                        if not len(x):
                            return residual.to(self.dtype)
                case AddNorm():
                    x = run.add_norm(x, None, held, torch.float32)
        return run.add_norm(x, residual, self._head.norm, self.dtype)

    def _read_stream(
        self, run: Operations, x: Tensor, residual: Tensor, norm: NormWeights | None
    ) -> Tensor:
        if norm:
            return run.add_norm(x, residual, norm, self.dtype)
        return residual.add_(x).to(self.dtype, copy=True)

    def logits(self, run: Operations, hidden: Tensor, adapters: Tensor) -> Tensor:
        """In float32. `adapters` is by row."""
        logits = _project(run, hidden, self.program.head, self._head, adapters).float()
        cap = self.program.head.cap
        return (logits / cap).tanh_().mul_(cap) if cap else logits

    def _rotation(self, rope: Rope, layout: Layout, slots: Slots) -> Tensor:
        frequencies, long = self._frequencies[rope]
        if rope.long_frequencies:
            frequencies = long.where(slots.long_rope[layout.slots, None], frequencies)
        angles = layout.positions[:, None] * frequencies
        cos = angles.cos()
        sin = angles.sin()
        rotation = (torch.cat([cos, cos, -sin, sin], 1) * rope.scale).view(len(angles), 2, -1)
        if still := self.program.shape.head_size - rotation.shape[2]:
            rotation = functional.pad(rotation, (0, still))
            rotation[:, 0, -still:] = 1
        return rotation


def _project(
    run: Operations, x: Tensor, op: Linear, weights: LinearWeights, adapters: Tensor
) -> Tensor:
    x = _linear(run, x, weights, adapters)
    if op.activation != "NONE":
        x = run.activate(x, op.activation, op.gated)
    return x if op.scale == 1 else x.mul_(op.scale)


def _mix(run: Operations, x: Tensor, op: Experts, held: ExpertWeights, adapters: Tensor) -> Tensor:
    """The host waits to learn each expert's number of rows, and runs those that have any."""
    weights, chosen = functional.linear(x.float(), held.router).softmax(1).topk(op.chosen)
    if op.normalised:
        weights /= weights.sum(1, keepdim=True)
    counts = chosen.flatten().bincount(minlength=len(op.experts)).tolist()
    mixed = torch.zeros(x.shape, device=x.device)
    routes = chosen.flatten().argsort(stable=True).split(counts)
    for route, linears, matrices in zip(routes, op.experts, held.experts, strict=True):
        if len(route):
            rows = route // op.chosen
            y = x[rows]
            for linear, matrix in zip(linears, matrices, strict=True):
                y = _project(run, y, linear, matrix, adapters)
            mixed.index_add_(0, rows, y * weights.flatten()[route, None])
    return mixed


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
    first = 0
    for norm in layer.wide_norms:
        part = qkv[:, first : first + len(norm.weight)]
        part.copy_(run.add_norm(part, None, norm, qkv.dtype))
        first += len(norm.weight)
    query = run.rope_and_store(qkv, layer, rotation, layout.places)
    attended = run.attention(query, layer.keys, layer.values, layout, op.scale, op.window, op.cap)
    return attended.flatten(1)
