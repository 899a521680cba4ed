"""Binding a program to its weights, as the operations that C++ runs."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from causeway.models.model import Model
from causeway.models.program import (
    Attend,
    Convolve,
    DeltaRule,
    Elementwise,
    Embed,
    Experts,
    Linear,
    Norm,
    Operation,
    Rope,
    Value,
    Vector,
)
from causeway.runners.base import Capacity
from causeway.runners.cpu.adapters import LowRanks
from causeway.runners.cpu.packing import Packer, fuse, pad_rows
from causeway.runners.states import StatePositions


@dataclass(frozen=True)
class Memories:
    """A model's KV caches, recurrent layers and adapters. Its self-draft shares them."""

    caches: list[Any]
    recurrences: list[Any]
    positions: StatePositions
    sliding: list[Any]  # those of the caches that have fewer pages than blocks
    low_ranks: LowRanks

    @classmethod
    def of(cls, kernels: ModuleType, model: Model, capacity: Capacity, exact: bool) -> "Memories":
        caches: list[Any] = []
        for op in model.program.attention:
            pages = capacity.window_pages if op.window else 0
            sizes = (capacity.blocks, op.key_heads, op.head_size, exact, pages)
            caches.append(kernels.Cache(*sizes) if op.shares is None else caches[op.shares])
        cells = (capacity.sequences, capacity.snapshots)
        read = model.weights.of_vector

        def recurrence(op: Convolve | DeltaRule) -> Any:
            if isinstance(op, DeltaRule):
                sizes = (op.key_heads, op.heads, op.key_size, op.value_size)
                gates = (-np.exp(read(op.log_rates))).tolist(), read(op.time_bias).tolist()
                return kernels.DeltaRule(*cells, *sizes, True, False, *gates)
            by_tap = read(op.weight).reshape(op.source.width, -1).T
            bias = read(op.bias).tolist() if op.bias else []
            activation = kernels.Activation[op.activation]
            return kernels.Convolution(
                *cells, len(by_tap), by_tap.ravel().tolist(), bias, activation
            )

        recurrences = list(map(recurrence, model.program.recurrences))
        layers = zip(model.program.attention, caches, strict=True)
        sliding = [cache for op, cache in layers if op.window and op.shares is None]
        positions = StatePositions(capacity.sequences)
        return cls(caches, recurrences, positions, sliding, LowRanks(kernels, model.program))


class Assembler:
    def __init__(self, model: Model, packer: Packer, memories: Memories) -> None:
        self._kernels = packer.kernels
        self._program = model.program
        self._weights = model.weights
        self._low_ranks = memories.low_ranks
        self._packer = packer
        self._caches = iter(memories.caches)
        self._recurrences = iter(memories.recurrences)
        self._ropes: dict[Rope, Any] = {}
        self._registers: dict[Value, int] = {}

    def assemble(self, pool: object, exact: bool) -> Any:
        program = self._program
        kernels = self._kernels
        operations = list(map(self._bind, program.operations))
        last = program.last_mixer(counting_shared=False)
        kept = map(self._register, program.live_values()[last])
        operations.insert(last + 1, kernels.KeepOutputs(list(kept)))
        output = self._register(program.output)
        head = program.head and self._linear(program.head)
        values = [
            kernels.Value(self._registers[v.whole], v.first, v.width) for v in self._registers
        ]
        return kernels.Model(
            pool, exact, values, operations, output, self._norm(program.norm), head
        )

    def _register(self, value: Value) -> int:
        self._registers.setdefault(value.whole, len(self._registers))
        return self._registers.setdefault(value, len(self._registers))

    def _bind(self, op: Operation) -> Any:
        kernels = self._kernels
        if isinstance(op, Embed):
            stored = self._weights.of_table(op)
            table = None if op.in_file else self._packer.pack([stored], table=True)
            target = self._register(op.target)
            settings = (op.by_position, op.accumulate, op.image_scale)
            return kernels.Embed(target, table, op.scale, *settings)
        ends = (self._register(op.source), self._register(op.target))
        match op:
            case Linear():
                return self._linear(op)
            case Attend():
                layer = kernels.AttentionLayer(
                    *(next(self._caches), op.heads, op.scale, op.window, False, op.cap),
                    *(self._numbers(op.sinks, []), op.shares is None, self._rope(op.rope)),
                    *map(self._norm, (op.query_norm, op.key_norm, op.value_norm)),
                )
                return kernels.Attend(*ends, layer)
            case Convolve():
                return kernels.Convolve(*ends, next(self._recurrences))
            case DeltaRule():
                return kernels.Recur(*ends, self._register(op.gates), next(self._recurrences))
            case Elementwise():
                gate = self._register(op.gate) if op.gate else None
                (factor,) = self._numbers(op.factor, [1.0])
                finish = (kernels.Activation[op.activation], op.scale * factor, op.accumulate)
                return kernels.Elementwise(*ends, self._norm(op.norm), gate, *finish)
            case Experts():
                return kernels.Experts(
                    *(*ends, self._register(op.scores)),
                    [(self._linear(widen), self._linear(narrow)) for widen, narrow in op.experts],
                    *(op.chosen, op.sigmoid, op.normalised),
                    self._numbers(op.preferences, [0.0] * len(op.experts)),
                    self._numbers(op.scales, [1.0] * len(op.experts)),
                    op.accumulate,
                )

    def _numbers(self, vector: Vector | None, otherwise: list[float]) -> list[float]:
        return list(self._weights.of_vector(vector).tolist()) if vector else otherwise

    def _linear(self, op: Linear) -> Any:
        is_head = op is self._program.head
        parts, biases = self._weights.of_linear(op, is_head)
        if op.exact:
            matrix = self._packer.of_floats(np.concatenate([part.floats() for part in parts]))
        else:
            # Grouped attention's values are few, and cause a fifth of all that 4 bits lose.
            name, last = [*op.parts.items()][-1]
            is_precise = name.endswith("v_proj") and 4 * last < op.target.width and not op.order
            matrix = self._packer.pack(parts, op.gated, is_head, last * is_precise)
        return self._kernels.Linear(
            self._register(op.source),
            -1 if is_head else self._register(op.target),  # logits are made a few rows at a time
            matrix,
            pad_rows(fuse(biases, op.gated)).tolist() if biases else [],
            self._norm(op.norm),
            self._kernels.Activation[op.activation],
            op.gated,
            op.cap,
            op.scale,
            op.accumulate,
            self._low_ranks.of(op, matrix.outputs),
        )

    def _norm(self, norm: Norm | None) -> Any:
        if norm is None:
            return None
        weight, bias = self._weights.of_norm(norm)
        biases = [] if bias is None else bias.tolist()
        return self._kernels.Norm(weight.tolist(), biases, norm.epsilon, norm.centred)

    def _rope(self, rope: Rope | None) -> Any:
        if rope and rope not in self._ropes:
            self._ropes[rope] = self._kernels.Rope(
                rope.frequencies, rope.long_frequencies, rope.scale, rope.parts
            )
        return self._ropes[rope] if rope else None
