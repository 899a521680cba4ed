"""A program's weights and KV cache on a device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from causeway.checkpoint import tensors as stored
from causeway.models.model import Model
from causeway.models.program import AddNorm, Attend, Embed, Experts, Linear, Norm, Operation
from causeway.runners.base import BLOCK
from causeway.runners.gpu.quantization import Quantized
from causeway.runners.torch.stored import from_stored

_READ_WEIGHTS = 2**23  # at a time, so that the host never holds a whole matrix

Matrix = Tensor | Quantized  # [outputs, inputs]
Matrices = dict[tuple[stored.Tensor, ...], Matrix]  # by the parts that each fuses


@dataclass(frozen=True)
class NormWeights:
    weight: Tensor  # float32
    bias: Tensor | None  # a layer norm has one, and an RMS norm has none
    epsilon: float


@dataclass(frozen=True)
class LowRank:
    """Every adapter's LoRA factors side by side, so that any mix of adapters is two products."""

    down: Tensor  # [ranks, inputs]
    up: Tensor  # [outputs, ranks]
    owners: Tensor | None  # [ranks]: each one's adapter; None if every sequence uses them all


@dataclass(frozen=True)
class LinearWeights:
    matrix: Matrix
    bias: Tensor | None
    norm: NormWeights | None
    low_rank: LowRank | None


@dataclass(frozen=True)
class ExpertWeights:
    norm: NormWeights
    router: Tensor  # float32
    experts: list[tuple[LinearWeights, LinearWeights]]


@dataclass
class AttentionLayer:
    heads: int
    keys: Tensor  # [places, key heads, size], like the values
    values: Tensor
    query_norm: NormWeights | None
    key_norm: NormWeights | None
    rotary: int | None = None  # how many of a head's dimensions rotate, if not all
    wide_norms: tuple[NormWeights, ...] = ()  # over all queries, and over all keys

    def resize(self, blocks: int) -> None:
        self.keys = self.keys.new_zeros(blocks * BLOCK, *self.keys.shape[1:])
        self.values = torch.zeros_like(self.keys)


class Loader:
    def __init__(
        self,
        model: Model,
        device: torch.device,
        dtype: torch.dtype,
        bits: int | None,
        earlier: Matrices | None = None,
    ) -> None:
        """`earlier` holds matrices that were loaded in the same precision."""
        self._model = model
        self._weights = model.weights
        self.device = device
        self.dtype = dtype
        self._bits = bits
        self._earlier = earlier or {}
        self.matrices: Matrices = {}  # so that a tied head loads once

    def weights_of(self, op: Operation) -> Any:
        match op:
            case Embed():
                return self._matrix([self._weights.of_table(op)], is_table=True)
            case Linear():
                return self.linear(op)
            case Attend():
                return self._attention(op)
            case AddNorm():
                return self.norm(op.norm)
            case Experts():
                router = self._send(self._weights.of_router(op), torch.float32)
                experts = [
                    (self.linear(widen), self.linear(narrow)) for widen, narrow in op.experts
                ]
                return ExpertWeights(self.norm(op.norm), router, experts)

    def linear(self, op: Linear) -> LinearWeights:
        parts, biases = self._weights.of_linear(op)
        return LinearWeights(
            self._matrix(parts, op is self._model.program.head, op.transposed),
            self._send(np.concatenate(biases), self.dtype) if biases else None,
            self.norm(op.norm) if op.norm else None,
            self._low_rank(op),
        )

    def _attention(self, op: Attend) -> AttentionLayer:
        """Its cache has no blocks yet."""
        empty = torch.empty(0, op.key_heads, op.head_size, dtype=self.dtype, device=self.device)
        query_norm, key_norm = (self.norm(n) if n else None for n in (op.query_norm, op.key_norm))
        rotary = 2 * len(op.rope.frequencies) if op.rope else None
        if query_norm and key_norm and len(query_norm.weight) > op.head_size:
            return AttentionLayer(
                op.heads, empty, empty, None, None, rotary, (query_norm, key_norm)
            )
        return AttentionLayer(op.heads, empty, empty, query_norm, key_norm, rotary)

    def norm(self, norm: Norm) -> NormWeights:
        weight, bias = self._weights.of_norm(norm)
        sent_bias = None if bias is None else self._send(bias, torch.float32)
        return NormWeights(self._send(weight, torch.float32), sent_bias, norm.epsilon)

    def _send(self, values: NDArray[Any], dtype: torch.dtype) -> Tensor:
        return torch.from_numpy(values).to(self.device, dtype)

    def _low_rank(self, op: Linear) -> LowRank | None:
        loras = self._model.loras
        found = {number: pair for number, lora in loras.items() if (pair := lora.factors(op))}
        if not found:
            return None
        down = np.concatenate([down for down, _ in found.values()])
        up = np.concatenate([np.concatenate(ups) for _, ups in found.values()], axis=1)
        owners = np.repeat(list(found), [len(down) for down, _ in found.values()])
        return LowRank(
            self._send(down, self.dtype),
            self._send(up, self.dtype),
            None if list(loras) == [0] else self._send(owners, torch.int32),
        )

    def _matrix(
        self, parts: Sequence[stored.Tensor], is_table: bool, transposed: bool = False
    ) -> Matrix:
        """A table embeds or predicts tokens. At 4 bits those would cost the most accuracy."""
        if (key := tuple(parts)) in self._earlier:
            self.matrices[key] = self._earlier[key]
        if key in self.matrices:
            return self.matrices[key]
        outputs = sum(part.shape[transposed] for part in parts)
        inputs = parts[0].shape[not transposed]
        matrix: Matrix
        if self._bits:
            matrix = Quantized.empty(outputs, inputs, 8 if is_table else self._bits, self.device)
        else:
            matrix = torch.empty(outputs, inputs, dtype=self.dtype, device=self.device)
        done = 0
        for rows in (rows for part in parts for rows in self._pieces(part, transposed)):
            if isinstance(matrix, Quantized):
                matrix.fill(done, rows)
            else:
                matrix[done : done + len(rows)] = rows
            done += len(rows)
        self.matrices[key] = matrix
        return matrix

    def _pieces(self, part: stored.Tensor, transposed: bool) -> Iterator[Tensor]:
        count = part.shape[0] if transposed else max(1, _READ_WEIGHTS // part.shape[1])
        for first in range(0, part.shape[0], count):
            rows = from_stored(part.read(first, first + count), part.dtype)
            yield rows.to(self.device).T if transposed else rows.to(self.device)
