"""LoRA adapters on the native runners. They are not merged, so any mix shares a batch."""

import numpy as np
from numpy.typing import NDArray

from causeway.base.errors import LoadError, UnsupportedError, brief
from causeway.checkpoint.adapter import Adapter
from causeway.checkpoint.names import is_of_text, short_name
from causeway.checkpoint.tensors import Tensor
from causeway.models.program import Linear, Program
from causeway.models.weights import arranged

_DOWN = ".lora_A.weight"
_UP = ".lora_B.weight"


class Lora:
    def __init__(self, adapter: Adapter, alone: bool) -> None:
        """An adapter that is `alone` may also replace tensors of the base model."""
        self.adapter = adapter
        tensors = {name: one for name, one in adapter.tensors().items() if is_of_text(name)}
        modules = [name.removesuffix(_DOWN) for name in tensors if name.endswith(_DOWN)]
        self._factors = {
            short_name(module): (module, tensors.pop(module + _DOWN), tensors.pop(module + _UP))
            for module in modules
            if module + _UP in tensors
        }
        self.replacements: dict[str, Tensor] = {short_name(k): v for k, v in tensors.items()}
        for name in tensors:
            if "lora_" in name or not alone:
                raise UnsupportedError(f"the adapter {adapter.folder.name} holds {name}")

    @classmethod
    def beside_others(cls, adapter: Adapter, program: Program) -> "Lora":
        """Read an adapter for a model that is loaded already."""
        try:
            for key, value in adapter.variants():
                raise UnsupportedError(f"it sets {key} to {brief(value)}")
            lora = cls(adapter, alone=False)
            lora.check_fits(program)
        except UnsupportedError as reason:
            raise LoadError(
                f"the native runner cannot add {adapter.folder.name}, as {reason}: "
                "name it at the start, or set runner to torch"
            ) from None
        return lora

    def check_fits(self, program: Program) -> None:
        linears = [op for op in (*program.operations, program.head) if isinstance(op, Linear)]
        shapes = {
            name: (outputs, op.source.width) for op in linears for name, outputs in op.parts.items()
        }
        for name, (module, down, up) in self._factors.items():
            if name in program.idle:
                continue
            if program.has_experts and name not in shapes:
                raise UnsupportedError(f"its adapter changes {module}")
            if shapes.get(name) != (up.shape[0], down.shape[-1]) or up.shape[1] != down.shape[0]:
                raise self.adapter.misfit(module)

    def factors(self, op: Linear) -> tuple[NDArray[np.float32], list[NDArray[np.float32]]] | None:
        """Return a fused matrix's LoRA: its parts' A matrices stacked, and each scaled B."""
        found = {name: self._factors[name] for name in op.parts if name in self._factors}
        if not found:
            return None
        down = np.concatenate([part.floats() for _, part, _ in found.values()])
        ups = {name: np.zeros((outputs, len(down)), "f") for name, outputs in op.parts.items()}
        first = 0
        for name, (module, _, up) in found.items():
            rank = up.shape[1]
            ups[name][:, first : first + rank] = up.floats() * self.adapter.scale(module, rank)
            first += rank
        return down, arranged(op, list(ups.values()))
