"""Binding a program to its weights, as the operations that C++ runs."""

from types import ModuleType
from typing import Any

from causeway.models.model import Model
from causeway.models.program import (
    AddNorm,
    Attend,
    Embed,
    Experts,
    Linear,
    Norm,
    Operation,
    Rope,
    Value,
)
from causeway.runners.cpu.packing import Packer, fuse, pad_rows


class Assembler:
    def __init__(
        self, kernels: ModuleType, model: Model, packer: Packer, caches: list[Any]
    ) -> None:
        """`caches` has the KV cache of each of the program's attention operations."""
        self._kernels = kernels
        self._program = model.program
        self._weights = model.weights
        self._loras = model.loras
        self._packer = packer
        self._caches = iter(caches)
        self._ropes: dict[Rope, Any] = {}
        self._registers: dict[Value, int] = {}

    def assemble(self, pool: object, exact: bool) -> Any:
        program = self._program
        operations = list(map(self._bind, program.operations))
        kept = map(self._register, program.live_values()[program.last_mixer])
        operations.insert(program.last_mixer + 1, self._kernels.KeepOutputs(list(kept)))
        output = self._register(program.output)
        head = program.head and self._linear(program.head)
        widths = [value.width for value in self._registers]
        norm = self._norm(program.norm)
        return self._kernels.Model(pool, exact, widths, operations, output, norm, head)

    def _register(self, value: Value) -> int:
        return self._registers.setdefault(value, len(self._registers))

    def _bind(self, op: Operation) -> Any:
        kernels = self._kernels
        if isinstance(op, Embed):
            table = self._packer.pack([self._weights.of_table(op)], table=True)
            target = self._register(op.target)
            return kernels.Embed(target, table, op.scale, op.by_position, op.accumulate)
        ends = (self._register(op.source), self._register(op.target))
        match op:
            case Linear():
                return self._linear(op)
            case Attend():
                norms = map(self._norm, (op.query_norm, op.key_norm))
                settings = (op.heads, op.scale, op.window, op.cap, self._rope(op.rope))
                layer = kernels.AttentionLayer(next(self._caches), *settings, *norms)
                return kernels.Attend(*ends, layer)
            case AddNorm():
                return kernels.AddNorm(*ends, self._norm(op.norm))
            case Experts():
                return kernels.Experts(
                    *ends,
                    self._norm(op.norm),
                    self._packer.of_floats(self._weights.of_router(op)),
                    [(self._linear(widen), self._linear(narrow)) for widen, narrow in op.experts],
                    op.chosen,
                    op.normalised,
                )

    def _linear(self, op: Linear) -> Any:
        is_head = op is self._program.head
        parts, biases = self._weights.of_linear(op)
        return self._kernels.Linear(
            self._register(op.source),
            -1 if is_head else self._register(op.target),  # logits are made a few rows at a time
            self._packer.pack(parts, gated=op.gated, transposed=op.transposed, table=is_head),
            pad_rows(fuse(biases, op.gated)).tolist() if biases else [],
            self._norm(op.norm),
            self._kernels.Activation[op.activation],
            op.gated,
            op.cap,
            op.scale,
            op.accumulate,
            self._low_ranks(op),
        )

    def _low_ranks(self, op: Linear) -> dict[int, tuple[Any, ...]]:
        packed = {}
        for number, lora in self._loras.items():
            if factors := lora.factors(op):
                down, ups = factors
                packed[number] = tuple(map(self._packer.of_floats, (down, fuse(ups, op.gated))))
        return packed

    def _norm(self, norm: Norm | None) -> Any:
        if norm is None:
            return None
        weight, bias = self._weights.of_norm(norm)
        biases = [] if bias is None else bias.tolist()
        return self._kernels.Norm(weight.tolist(), biases, norm.epsilon, norm.centred)

    def _rope(self, rope: Rope | None) -> Any:
        if rope and rope not in self._ropes:
            self._ropes[rope] = self._kernels.Rope(
                rope.frequencies, rope.long_frequencies, rope.scale
            )
        return self._ropes[rope] if rope else None
