"""What the torch runner computes with on any device: Triton's kernels, or their references."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from causeway.checkpoint import tensors as stored
from causeway.runners.base import Capacity
from causeway.runners.gpu.operations import REFERENCE, Operations
from causeway.runners.gpu.quantization import Quantized
from causeway.runners.gpu.tensors import Matrix, load_matrix
from causeway.runners.transformers.layers import Layers


class Product(Protocol):
    """A packed matrix [outputs, inputs], or one for each expert."""

    @property
    def format(self) -> str: ...

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor: ...

    def rows(self, ids: Tensor) -> Tensor: ...

    def expert(self, number: int) -> "Product": ...

    def grouped(self, x: Tensor, chosen: Tensor) -> Tensor:
        """Multiply by the experts that each row has `chosen`, which gives a row for each choice.

        x has a row for each of those rows, or for each choice.
        """

    def unpacked(self) -> Tensor:
        """Return [experts, outputs, inputs]."""


@dataclass
class Kernels:
    device: torch.device
    dtype: torch.dtype  # of activations
    exact: bool  # nothing is rounded to less than float32
    quantize: str | None = None
    packs_matrices: bool = False  # otherwise only experts, as PyTorch's own product is the best
    run: Operations = REFERENCE

    def pack(self, parts: Sequence[stored.Tensor], is_table: bool) -> Product:
        matrix = load_matrix(parts, self.device, self.dtype, self.quantize, is_table)
        return DeviceProduct(self, matrix, len(parts))

    def layers(self, capacity: Capacity) -> Layers:
        return Layers(capacity, self.run)

    def for_towers(self) -> AbstractContextManager[Any]:
        """Return the context in which a vision tower runs."""
        return nullcontext()


@dataclass(frozen=True)
class DeviceProduct:
    kernels: Kernels
    matrix: Matrix  # one expert's rows after another's
    experts: int

    @property
    def format(self) -> str:
        matrix = self.matrix
        name = matrix.kind.lower() if isinstance(matrix, Quantized) else str(matrix.dtype)
        return name.removeprefix("torch.")

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if not isinstance(self.matrix, Quantized):
            return functional.linear(x, self.matrix, bias)
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        if not len(rows):
            return x.new_empty(*x.shape[:-1], len(self.matrix))
        return self.kernels.run.quantized_linear(rows, self.matrix, bias).view(*x.shape[:-1], -1)

    def rows(self, ids: Tensor) -> Tensor:
        return self.matrix.rows(ids) if isinstance(self.matrix, Quantized) else self.matrix[ids]

    def expert(self, number: int) -> Product:
        outputs = len(self.matrix) // self.experts
        own = self.matrix[number * outputs : (number + 1) * outputs]
        return DeviceProduct(self.kernels, own, 1)

    def grouped(self, x: Tensor, chosen: Tensor) -> Tensor:
        run = self.kernels.run
        lists = run.list_pairs(chosen.int().contiguous(), self.experts)
        return run.grouped_linear(x.contiguous(), lists, chosen.numel(), self.matrix, None)

    def unpacked(self) -> Tensor:
        ids = torch.arange(len(self.matrix), device=self.kernels.device)
        return torch.unflatten(self.rows(ids), 0, (self.experts, -1))
