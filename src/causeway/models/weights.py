"""A checkpoint's tensors under the names that a program uses."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from causeway.base.errors import LoadError, UnsupportedError
from causeway.checkpoint.names import is_of_text, short_name
from causeway.checkpoint.tensors import STORAGE, Rows, Tensor
from causeway.models.program import Embed, Experts, Linear, Norm

_COMPARED_ROWS = 1024

Floats = NDArray[np.float32]


class Weights:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = {short_name(k): v for k, v in tensors.items() if is_of_text(k)}

    def tie(self, embedding: str, head: str) -> None:
        """Make two names one tensor, whichever was stored, unless both were and they differ."""
        stored = [self.tensors[name] for name in (embedding, head) if name in self.tensors]
        if len(stored) == 1 or (stored and _equal(*stored)):
            self.tensors[embedding] = self.tensors[head] = stored[0]

    def main_dtype(self) -> str:
        largest = max(self.tensors.values(), key=lambda t: math.prod(t.shape), default=None)
        return largest.dtype if largest else "F32"

    def take(self, name: str, *shape: int) -> Tensor:
        tensor = self.tensors.get(name)
        if tensor is None:
            raise LoadError(
                f"the checkpoint has no tensor {name}: check that config.json belongs to these "
                "weights, and that they are of a causal language model"
            )
        if tensor.dtype not in STORAGE:
            raise UnsupportedError(f"its weights are stored as {tensor.dtype}")
        if tensor.shape != shape:
            raise LoadError(
                f"{name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}: "
                "save the config that belongs to these weights"
            )
        return tensor

    def of_table(self, op: Embed) -> Tensor:
        return self.take(f"{op.name}.weight", op.rows, op.target.width)

    def of_router(self, op: Experts) -> Floats:
        """A router stays in float32: it is small, and rounding it would choose other experts."""
        return self.take(f"{op.router}.weight", len(op.experts), op.source.width).floats()

    def of_linear(self, op: Linear) -> tuple[list[Tensor], list[Floats]]:
        """Return the matrices that an operation fuses, and their biases if it has any."""
        inputs = op.source.width
        matrices = [
            self.take(f"{name}.weight", *((inputs, size) if op.transposed else (size, inputs)))
            for name, size in op.parts.items()
        ]
        if op.gated and len(matrices) == 1:
            matrices = Rows.split(matrices[0], 2)
        parts = op.parts.items() if op.bias else ()
        return matrices, [self.take(f"{name}.bias", size).floats() for name, size in parts]

    def of_norm(self, norm: Norm) -> tuple[Floats, Floats | None]:
        width = norm.width
        weight = self.take(f"{norm.name}.weight", width).floats() + np.float32(norm.offset)
        return weight, self.take(f"{norm.name}.bias", width).floats() if norm.centred else None


def _equal(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.dtype) == (b.shape, b.dtype) and all(
        np.array_equal(a.read(row, row + _COMPARED_ROWS), b.read(row, row + _COMPARED_ROWS))
        for row in range(0, a.shape[0], _COMPARED_ROWS)
    )
