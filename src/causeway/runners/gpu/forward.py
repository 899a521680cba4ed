"""The GPU's interpreter of a `Program`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from causeway.models.model import Model
from causeway.models.program import (
    Attend,
    Convolve,
    DeltaRule,
    Elementwise,
    Embed,
    Experts,
    Linear,
    Operation,
    Rope,
    Value,
)
from causeway.runners.gpu.operations import Operations
from causeway.runners.gpu.quantization import Quantized
from causeway.runners.gpu.tensors import (
    AttentionLayer,
    ExpertWeights,
    LinearWeights,
    Loader,
    NormWeights,
    RecurrentLayer,
)
from causeway.runners.torch.attention import Scoring
from causeway.runners.torch.layout import Layout
from causeway.runners.torch.slots import Slots


class _Values:
    """The activations of one forward pass.

    A value that is added to is held in float32. An addition to it waits for the norm that next
    reads it, so that one kernel does both.
    """

    def __init__(self, run: Operations, dtype: torch.dtype) -> None:
        self._run = run
        self._dtype = dtype
        self._held: dict[Value, Tensor] = {}
        self._due: dict[Value, Tensor] = {}

    def read(self, value: Value, norm: NormWeights | None = None, dtype: Any = None) -> Tensor:
        dtype = dtype or self._dtype
        if norm is None:
            return self.as_held(value).to(dtype)
        if value in self._due:
            return self._run.add_norm(self._due.pop(value), self._held[value], norm, dtype)
        return self._run.add_norm(self.as_held(value), None, norm, dtype)

    def as_held(self, value: Value) -> Tensor:
        held, due = self._held[value.whole], self._due.pop(value.whole, None)
        return (held if due is None else held.add_(due))[:, value.first : value.first + value.width]

    def write(self, op: Operation, x: Tensor) -> None:
        earlier = self._due.pop(op.target, None)
        if op.accumulate:
            held = self._held[op.target] = self._held[op.target].float()
            if earlier is not None:
                held.add_(earlier)
        (self._due if op.accumulate else self._held)[op.target] = x

    def keep(self, live: set[Value], rows: Tensor | None) -> None:
        """Free the other values. If `rows` is given, keep only those rows."""
        self._held, self._due = (
            {value: x if rows is None else x[rows] for value, x in tensors.items() if value in live}
            for tensors in (self._held, self._due)
        )


class Network:
    """A program with its weights, and the KV cache of each of its attention layers."""

    def __init__(self, model: Model, loader: Loader) -> None:
        self.program = program = model.program
        self.device = loader.device
        self.dtype = loader.dtype
        self._operations = [(op, loader.weights_of(op)) for op in program.operations]
        self._live = program.live_values()
        self._last_mixer = program.last_mixer()
        self._norm = loader.norm(program.norm)
        self._head = program.head and loader.linear(program.head)
        self.layers = [held for op, held in self._operations if isinstance(op, Attend)]
        self.recurrences = [
            held for _, held in self._operations if isinstance(held, RecurrentLayer)
        ]
        self._frequencies = {
            (op.rope, op.head_size): [
                torch.tensor(one, device=self.device)
                for one in (op.rope.frequencies, op.rope.long_frequencies, op.rope.parts)
            ]
            for op in program.attention
            if op.rope
        }
        self.pages: Tensor | None = None  # of each block in the sliding layers, if not its own

    def resize_cache(self, blocks: int, cells: int = 0, window_pages: int = 0) -> None:
        """A block that was never given a page has the last, which is for padding."""
        self.pages = None
        if window_pages:
            self.pages = torch.full([blocks], window_pages, dtype=torch.int32, device=self.device)
        for op, layer in zip(self.program.attention, self.layers, strict=True):
            if op.shares is None:
                layer.resize(window_pages + 1 if op.window and window_pages else blocks)
            else:
                owner = self.layers[op.shares]
                layer.keys, layer.values = owner.keys, owner.values
        for recurrence in self.recurrences:
            recurrence.resize(cells)

    def linears(self) -> list[tuple[Linear, LinearWeights]]:
        """Return the products that may have adapters."""
        every: list[tuple[Any, Any]] = [*self._operations, (self.program.head, self._head)]
        return [(op, held) for op, held in every if isinstance(op, Linear)]

    def share_cache(self, other: "Network") -> None:
        self.pages = other.pages
        for layer, theirs in zip(self.layers, other.layers, strict=True):
            layer.keys, layer.values = theirs.keys, theirs.values
        for recurrence, shared in zip(self.recurrences, other.recurrences, strict=True):
            recurrence.states = shared.states

    def tile_tokens(self, run: Operations) -> int | None:
        """Return the most tokens in a tile of attention, which must suit every layer."""
        shapes = {(op.heads // op.key_heads, op.head_size) for op in self.program.attention}
        return min(filter(None, (run.tile_tokens(*shape) for shape in shapes)), default=None)

    def hidden_states(self, run: Operations, layout: Layout, slots: Slots) -> Tensor:
        """Return the last hidden states of the output rows: [outputs, width]."""
        values = _Values(run, self.dtype)
        rotations = {key: self._rotation(*key, layout, slots) for key in self._frequencies}
        adapters = slots.adapters[layout.slots]
        sliding = layout
        if self.pages is not None:
            sliding = replace(layout, block_table=self.pages[layout.block_table])
        for index, (op, held) in enumerate(self._operations):
            match op:
                case Embed():
                    ids = layout.positions if op.by_position else layout.tokens
                    x = (held.rows(ids) if isinstance(held, Quantized) else held[ids]).float()
                    x = x if op.scale == 1 else x.mul_(op.scale)
                    if op.image_scale and layout.images:
                        x[layout.images.rows] = layout.images.embeddings * op.image_scale
                case Linear():
                    x = values.read(op.source, held.norm, torch.float32 if op.exact else None)
                    x = _project(run, x, op, held, adapters)
                case Experts():
                    x = _mix(run, values.read(op.source), values.as_held(op.scores), op, held)
                case Attend():
                    rotation = rotations[op.rope, op.head_size] if op.rope else None
                    where = sliding if op.window else layout
                    x = _attend(run, values.read(op.source), op, held, rotation, where)
                case Convolve():
                    x = run.convolve(values.read(op.source), held.settings, held.states, layout)
                case DeltaRule():
                    x, gates = values.read(op.source), values.read(op.gates)
                    x = run.delta_rule(x, gates, held.settings, held.states, layout)
                case Elementwise():
                    is_summed = op.accumulate or op.target == self.program.output
                    dtype = torch.float32 if is_summed else self.dtype
                    x = _elementwise(run, values, op, held[0], held[1], dtype)
            values.write(op, x)
            rows = layout.outputs if index == self._last_mixer else None
            if rows is not None and not len(rows):
                return x.new_empty(0, self.program.output.width, dtype=self.dtype)
            values.keep(self._live[index], rows)
            adapters = adapters if rows is None else adapters[rows]
        return values.read(self.program.output, self._norm)

    def logits(self, run: Operations, hidden: Tensor, adapters: Tensor) -> Tensor:
        """Return float32 logits. `adapters` has each row's adapter."""
        head = self.program.head
        assert head and self._head  # noqa: PT018
        logits = _project(run, hidden, head, self._head, adapters).float()
        return (logits / head.cap).tanh_().mul_(head.cap) if head.cap else logits

    def _rotation(self, rope: Rope, head_size: int, layout: Layout, slots: Slots) -> Tensor:
        frequencies, long, parts = self._frequencies[rope, head_size]
        if rope.long_frequencies:
            frequencies = long.where(slots.is_long[layout.slots, None], frequencies)
        positions = layout.rope_positions(slots)
        has_parts = rope.parts and layout.images
        angles = (positions[:, parts] if has_parts else positions[:, :1]) * frequencies
        cos = angles.cos()
        sin = angles.sin()
        rotation = (torch.cat([cos, cos, -sin, sin], 1) * rope.scale).view(len(angles), 2, -1)
        if still := head_size - rotation.shape[2]:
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


def _elementwise(
    run: Operations,
    values: _Values,
    op: Elementwise,
    norm: NormWeights | None,
    scale: float,
    dtype: torch.dtype,
) -> Tensor:
    if norm and len(norm.weight) == op.source.width and not op.gate and scale == 1:
        return values.read(op.source, norm, dtype)
    gate = values.as_held(op.gate) if op.gate else None
    return run.elementwise(values.as_held(op.source), norm, gate, op.activation, scale, dtype)


def _mix(run: Operations, x: Tensor, scores: Tensor, op: Experts, held: ExpertWeights) -> Tensor:
    experts, weights = run.route(scores, held.router)
    lists, pairs = run.list_pairs(experts, len(op.experts)), experts.numel()
    x = run.grouped_linear(x, lists, pairs, held.widen.matrix, held.widen.bias)
    x = run.activate(x, op.experts[0][0].activation, True)
    x = run.grouped_linear(x, lists, pairs, held.narrow.matrix, held.narrow.bias)
    return run.combine(x, weights)


def _linear(run: Operations, x: Tensor, weights: LinearWeights, adapters: Tensor) -> Tensor:
    if isinstance(weights.matrix, Quantized):
        result = run.quantized_linear(x, weights.matrix, weights.bias)
    else:
        result = functional.linear(x, weights.matrix, weights.bias)
    if low_rank := weights.low_rank:
        ranks = functional.linear(x, low_rank.down)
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
    scoring = Scoring(op.scale, op.window, op.cap, layer.sinks)
    return run.attention(query, layer.keys, layer.values, layout, scoring).flatten(1)
