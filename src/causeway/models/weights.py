"""A checkpoint's tensors under the names that a program uses."""

import math
import re
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from causeway.base.errors import LoadError, UnsupportedError
from causeway.checkpoint import four_bit
from causeway.checkpoint.formats.quantized import is_of_bitsandbytes
from causeway.checkpoint.formats.rounding import Rounding
from causeway.checkpoint.names import is_of_text, short_name
from causeway.checkpoint.tensors import STORAGE, Reordered, Rows, Tensor
from causeway.models.program import Embed, Experts, Linear, Norm, Program, Vector

_COMPARED_ROWS = 1024
_STACKED = re.compile(r"(.*\.experts)\.(\w+_proj)(_bias)?")

Floats = NDArray[np.float32]


def _unstacked(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Name each expert's own matrix and bias, where one tensor holds those of all of them."""
    if (found := _STACKED.fullmatch(name)) and len(tensor.shape) > 1:
        kind = "bias" if found[3] else "weight"
        for number, part in enumerate(tensor.unbind()):
            yield f"{found[1]}.{number}.{found[2]}.{kind}", part
    else:
        yield name, tensor


class Weights:
    def __init__(self, tensors: Mapping[str, Tensor], rounding: Rounding | None = None) -> None:
        own = ((short_name(name), one) for name, one in tensors.items() if is_of_text(name))
        self.tensors = dict(part for pair in own for part in _unstacked(*pair))
        self._rounding = rounding

    def split_experts(self, program: Program) -> None:
        """Give experts the names that a program has for them, if they were saved stacked."""
        mixtures = (op for op in program.operations if isinstance(op, Experts))
        for widen, narrow in (expert for op in mixtures for expert in op.experts):
            (down,) = narrow.parts
            at = down.rpartition(".")[0]
            if len(widen.parts) == 2 and f"{at}.gate_up_proj.weight" in self.tensors:
                halves = Rows.split(self.tensors.pop(f"{at}.gate_up_proj.weight"), 2)
                self.tensors |= {f"{n}.weight": t for n, t in zip(widen.parts, halves, strict=True)}
                self.tensors[f"{down}.weight"] = self.tensors.pop(f"{at}.down_proj.weight")

    def tie(self, embedding: str, head: str) -> None:
        """Make two names one tensor, whichever was stored, unless both were and they differ."""
        stored = [self.tensors[name] for name in (embedding, head) if name in self.tensors]
        if len(stored) == 1 or (stored and _equal(*stored)):
            self.tensors[embedding] = self.tensors[head] = stored[0]

    def main_dtype(self) -> str:
        plain = (tensor for tensor in self.tensors.values() if tensor.dtype in STORAGE)
        largest = max(plain, key=lambda t: math.prod(t.shape), default=None)
        return largest.dtype if largest else "F32"

    def take(self, name: str, *shape: int) -> Tensor:
        tensor = self.tensors.get(name)
        if tensor is None:
            raise LoadError(
                f"the checkpoint has no tensor {name}: check that config.json belongs to these "
                "weights, and that they are of a causal language model"
            )
        if tensor.dtype not in STORAGE and tensor.dtype not in four_bit.TABLES:
            raise UnsupportedError(f"its weights are stored as {tensor.dtype}")
        if tensor.shape != shape:
            raise LoadError(
                f"{name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}: "
                "save the config that belongs to these weights"
            )
        return tensor

    def of_table(self, op: Embed) -> Tensor:
        return self.take(f"{op.name}.weight", op.rows, op.target.width)

    def of_vector(self, vector: Vector) -> Floats:
        stored = self.tensors.get(vector.name)
        is_right = stored and math.prod(stored.shape) == vector.size
        shape = stored.shape if stored and is_right else (vector.size,)
        return self.take(vector.name, *shape).floats().reshape(-1)

    def of_linear(self, op: Linear, is_head: bool = False) -> tuple[list[Tensor], list[Floats]]:
        """Return the matrices that an operation fuses, each [outputs, inputs], and any biases."""
        matrices = [self._matrix(op, name, not (is_head or op.exact)) for name in op.parts]
        if op.order:
            matrices = [Reordered.of(matrices, op.order)]
        if op.gated and len(matrices) == 1:
            matrices = Rows.split(matrices[0], 2)
        parts = op.parts.items() if op.bias else ()
        biases = [self.take(f"{name}.bias", size).floats() for name, size in parts]
        return matrices, arranged(op, biases) if biases else []

    def _matrix(self, op: Linear, module: str, may_round: bool) -> Tensor:
        name, shape = f"{module}.weight", (op.parts[module], op.source.width)
        stored = self.tensors.get(name)
        # bitsandbytes saves GPT-2's matrices as it saves any others.
        is_transposed = op.transposed and not is_of_bitsandbytes(stored)
        matrix = (
            self.take(name, *shape[::-1]).transposed() if is_transposed else self.take(name, *shape)
        )
        return self._rounding.apply(module, matrix) if self._rounding and may_round else matrix

    def of_norm(self, norm: Norm) -> tuple[Floats, Floats | None]:
        width = norm.width
        if norm.name is None:
            return np.ones(width, np.float32), None
        name = norm.name if norm.name in self.tensors else f"{norm.name}.weight"
        weight = self.take(name, width).floats() + np.float32(norm.offset)
        return weight, self.take(f"{norm.name}.bias", width).floats() if norm.centred else None


def arranged(op: Linear, parts: list[Floats]) -> list[Floats]:
    """Arrange something that each of an operation's outputs has, as `of_linear` does its rows."""
    if op.order:
        parts = [np.concatenate(parts)[np.concatenate(op.order)]]
    return np.split(parts[0], 2) if op.gated and len(parts) == 1 else parts


def _equal(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.dtype) == (b.shape, b.dtype) and all(
        np.array_equal(a.read(row, row + _COMPARED_ROWS), b.read(row, row + _COMPARED_ROWS))
        for row in range(0, a.shape[0], _COMPARED_ROWS)
    )
