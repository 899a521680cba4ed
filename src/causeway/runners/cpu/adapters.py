"""A model's LoRA adapters in the kernels. They come and go while it runs."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from causeway.base.options import Options
from causeway.models.lora import Lora
from causeway.models.program import Linear, Program
from causeway.runners.cpu.packing import Packer, fuse


class LowRanks:
    """A model and a draft of its own weights share these."""

    def __init__(self, kernels: ModuleType, program: Program) -> None:
        self.program = program
        self._kernels = kernels
        self._linears = [op for op in (*program.operations, program.head) if isinstance(op, Linear)]
        self._held: dict[int, Any] = dict.fromkeys(map(id, self._linears))

    def of(self, op: Linear, outputs: int) -> Any:
        """Return where an operation finds its adapters. An expert's has none."""
        if id(op) in self._held and self._held[id(op)] is None:
            self._held[id(op)] = self._kernels.LowRanks(op.source.width, outputs)
        return self._held.get(id(op))

    def prepare(self, number: int, lora: Lora) -> Callable[[], None]:
        packer = Packer(self._kernels, self._kernels.Pool(1), Options())
        packed = []
        for op in self._linears:
            if factors := lora.factors(op):
                down, ups = factors
                matrices = tuple(map(packer.of_floats, (down, fuse(ups, op.gated))))
                packed.append((self._held[id(op)], matrices))

        def put_in() -> None:
            for held, matrices in packed:
                held.add(number, matrices)

        return put_in

    def remove(self, number: int) -> None:
        for held in self._held.values():
            held.remove(number)
