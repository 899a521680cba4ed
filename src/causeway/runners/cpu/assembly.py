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
    Register,
    Rope,
)
from causeway.runners.cpu.packing import Packer, fuse, pad_rows


class Assembler:
    def __init__(self, kernels: ModuleType, model: Model, packer: Packer) -> None:
        self._kernels = kernels
        self._program = model.program
        self._shape = model.program.shape
        self._weights = model.weights
        self._loras = model.loras
        self._packer = packer
        self._ropes: dict[Rope, Any] = {}

    def assemble(self, pool: object, cache: object) -> Any:
        program = self._program
        operations = []
        for operation in program.operations:
            operations.append(self._bind(operation))
            if isinstance(operation, Attend) and operation.layer == self._shape.layers - 1:
                operations.append(self._kernels.KeepOutputs([Register.HIDDEN, Register.ATTENDED]))
        head = self._linear(program.head)
        widths = [self._shape.width_of(register) for register in Register]
        return self._kernels.Model(pool, cache, widths, operations, head)

    def _bind(self, op: Operation) -> Any:
        kernels = self._kernels
        shape = self._shape
        match op:
            case Embed():
                table = self._weights.take(f"{op.name}.weight", op.rows, shape.width)
                return kernels.Embed(
                    Register.HIDDEN,
                    self._packer.pack([table], table=True),
                    op.scale,
                    op.by_position,
                )
            case Linear():
                return self._linear(op)
            case Attend():
                norms = map(self._norm, (op.query_norm, op.key_norm), shape.norm_widths(op))
                layer = kernels.AttentionLayer(
                    op.layer, shape.heads, op.scale, op.window, op.cap, self._rope(op.rope), *norms
                )
                return kernels.Attend(Register.QKV, Register.ATTENDED, layer)
            case AddNorm():
                norm = self._norm(op.norm, shape.width)
                return kernels.AddNorm(Register.BRANCH, Register.HIDDEN, norm)
            case Experts():
                return self._experts(op)

    def _experts(self, op: Experts) -> Any:
        """The router stays in float32: it is small, and rounding it would choose other experts."""
        count = len(op.experts)
        width = self._shape.width
        router = self._weights.take(f"{op.router}.weight", count, width).floats()
        return self._kernels.Experts(
            Register.HIDDEN,
            self._norm(op.norm, width),
            self._packer.fill(count, width, "F32", [router]),
            [(self._linear(widen), self._linear(narrow)) for widen, narrow in op.experts],
            op.chosen,
            op.normalised,
        )

    def _linear(self, op: Linear) -> Any:
        is_head = op is self._program.head
        inputs = self._shape.width_of(op.source)
        parts, biases = self._weights.of_linear(op, inputs)
        return self._kernels.Linear(
            op.source,
            op.target,
            self._packer.pack(parts, gated=op.gated, transposed=op.transposed, table=is_head),
            pad_rows(fuse(biases, op.gated)).tolist() if biases else [],
            self._norm(op.norm, inputs),
            self._kernels.Activation[op.activation],
            op.gated,
            op.cap,
            op.scale,
            op.target == Register.HIDDEN and not is_head,
            self._low_ranks(op),
        )

    def _low_ranks(self, op: Linear) -> dict[int, tuple[Any, ...]]:
        packed = {}
        for number, lora in self._loras.items():
            if factors := lora.factors(op):
                down, ups = factors
                packed[number] = tuple(
                    self._packer.fill(len(matrix), matrix.shape[1], "F32", [matrix])
                    for matrix in (down, fuse(ups, op.gated))
                )
        return packed

    def _norm(self, norm: Norm | None, width: int) -> Any:
        if norm is None:
            return None
        weight, bias = self._weights.of_norm(norm, width)
        biases = [] if bias is None else bias.tolist()
        return self._kernels.Norm(weight.tolist(), biases, norm.epsilon, norm.centred)

    def _rope(self, rope: Rope | None) -> Any:
        if rope and rope not in self._ropes:
            self._ropes[rope] = self._kernels.Rope(
                rope.frequencies, rope.long_frequencies, rope.scale
            )
        return self._ropes[rope] if rope else None
