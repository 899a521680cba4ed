"""A program's weights and KV cache on a device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from causeway.checkpoint import four_bit
from causeway.checkpoint import tensors as stored
from causeway.models.lora import Lora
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
    Vector,
)
from causeway.runners.base import BLOCK
from causeway.runners.gpu.quantization import Quantized
from causeway.runners.torch import recurrence
from causeway.runners.torch.recurrence import Convolution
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
    owners: Tensor  # [ranks]: each one's adapter
    parts: dict[int, tuple[Tensor, Tensor]]  # each adapter's own rows and columns of those

    @classmethod
    def of(cls, parts: dict[int, tuple[Tensor, Tensor]]) -> "LowRank | None":
        if not parts:
            return None
        downs, ups = zip(*parts.values(), strict=True)
        down, up, ranks = torch.cat(downs), torch.cat(ups, 1), list(map(len, downs))
        owners = torch.tensor(np.repeat(list(parts), ranks), device=down.device)
        views = zip(down.split(ranks), up.split(ranks, 1), strict=True)
        return cls(down, up, owners, dict(zip(parts, views, strict=True)))


def low_rank_factors(
    lora: Lora, op: Linear, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor] | None:
    if (found := lora.factors(op)) is None:
        return None
    dtype = torch.float32 if op.exact else dtype
    down, up = (torch.from_numpy(x).to(device, dtype) for x in (found[0], np.concatenate(found[1])))
    return down, up


@dataclass
class LinearWeights:
    matrix: Matrix
    bias: Tensor | None
    norm: NormWeights | None
    low_rank: LowRank | None


@dataclass(frozen=True)
class Router:
    """How a row's scores choose and weight its experts. See `models.program.Experts`."""

    chosen: int
    normalised: bool
    sigmoid: bool
    preferences: Tensor
    scales: Tensor


@dataclass(frozen=True)
class ExpertWeights:
    router: Router
    widen: LinearWeights  # every expert's rows, one expert after another
    narrow: LinearWeights


@dataclass
class RecurrentLayer:
    settings: Convolution | recurrence.DeltaRule
    states: Tensor  # [cells, ...]

    def resize(self, cells: int) -> None:
        self.states = self.states.new_zeros(cells, *self.states.shape[1:])


@dataclass
class AttentionLayer:
    heads: int
    keys: Tensor  # [places, key heads, size], like the values
    values: Tensor
    query_norm: NormWeights | None
    key_norm: NormWeights | None
    rotary: int | None = None  # how many of a head's dimensions rotate, if not all
    wide_norms: tuple[NormWeights, ...] = ()  # over all queries, and over all keys
    value_norm: NormWeights | None = None
    sinks: Tensor | None = None
    stores: bool = True  # otherwise its keys and values are another layer's

    def resize(self, blocks: int) -> None:
        self.keys = self.keys.new_zeros(blocks * BLOCK, *self.keys.shape[1:])
        self.values = torch.zeros_like(self.keys)


class Loader:
    def __init__(
        self,
        model: Model,
        device: torch.device,
        dtype: torch.dtype,
        quantize: str | None,
        earlier: Matrices | None = None,
    ) -> None:
        """`earlier` holds matrices that were loaded in the same precision."""
        self._model = model
        self._weights = model.weights
        self.device = device
        self.dtype = dtype
        self._quantize = quantize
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
            case Convolve():
                weight = self._vector(op.weight).view(op.source.width, -1).T.contiguous()
                convolution = Convolution(
                    weight, self._vector(op.bias) if op.bias else None, op.activation
                )
                return RecurrentLayer(convolution, weight.new_empty(0, *weight[1:].shape))
            case DeltaRule():
                rates = -self._vector(op.log_rates).exp()
                rule = recurrence.DeltaRule(op.key_heads, True, rates, self._vector(op.time_bias))
                return RecurrentLayer(
                    rule, rates.new_empty(0, op.heads, op.key_size, op.value_size)
                )
            case Elementwise():
                factor = float(self._weights.of_vector(op.factor)[0]) if op.factor else 1.0
                return op.norm and self.norm(op.norm), op.scale * factor
            case Experts():
                widens, narrows = zip(*op.experts, strict=True)
                ones = torch.ones(len(widens), device=self.device)
                preferences = self._vector(op.preferences) if op.preferences else 0 * ones
                scales = (self._vector(op.scales) if op.scales else ones) * narrows[0].scale
                router = Router(op.chosen, op.normalised, op.sigmoid, preferences, scales)
                return ExpertWeights(router, self.linear(*widens), self.linear(*narrows))

    def linear(self, op: Linear, *stacked: Linear) -> LinearWeights:
        """The rows of the `stacked` operations, which are other experts, follow this one's."""
        is_head = op is self._model.program.head
        read = [self._weights.of_linear(one, is_head) for one in (op, *stacked)]
        parts, biases = (
            [part for each in column for part in each] for column in zip(*read, strict=True)
        )
        dtype = torch.float32 if op.exact else self.dtype
        if op.exact:
            matrix: Matrix = self._send(np.concatenate([part.floats() for part in parts]), dtype)
        else:
            matrix = self._matrix(parts, is_head)
        return LinearWeights(
            matrix,
            self._send(np.concatenate(biases), dtype) if biases else None,
            self.norm(op.norm) if op.norm else None,
            LowRank.of(self._low_ranks(op)),
        )

    def _attention(self, op: Attend) -> AttentionLayer:
        """Its cache has no blocks yet."""
        empty = torch.empty(0, op.key_heads, op.head_size, dtype=self.dtype, device=self.device)
        query_norm, key_norm, value_norm = (
            self.norm(norm) if norm else None
            for norm in (op.query_norm, op.key_norm, op.value_norm)
        )
        wide: tuple[NormWeights, ...] = ()
        if query_norm and key_norm and len(query_norm.weight) > op.head_size:
            wide, query_norm, key_norm = (query_norm, key_norm), None, None
        rotary = 2 * len(op.rope.frequencies) if op.rope else None
        sinks = self._vector(op.sinks) if op.sinks else None
        return AttentionLayer(
            op.heads,
            empty,
            empty,
            query_norm,
            key_norm,
            rotary,
            wide,
            value_norm,
            sinks,
            op.shares is None,
        )

    def _vector(self, vector: Vector) -> Tensor:
        return self._send(self._weights.of_vector(vector), torch.float32)

    def norm(self, norm: Norm) -> NormWeights:
        weight, bias = self._weights.of_norm(norm)
        sent_bias = None if bias is None else self._send(bias, torch.float32)
        return NormWeights(self._send(weight, torch.float32), sent_bias, norm.epsilon)

    def _send(self, values: NDArray[Any], dtype: torch.dtype) -> Tensor:
        return torch.from_numpy(values).to(self.device, dtype)

    def _low_ranks(self, op: Linear) -> dict[int, tuple[Tensor, Tensor]]:
        loras = self._model.loras.items()
        found = ((n, low_rank_factors(lora, op, self.device, self.dtype)) for n, lora in loras)
        return {number: factors for number, factors in found if factors}

    def _matrix(self, parts: Sequence[stored.Tensor], is_table: bool) -> Matrix:
        if (key := tuple(parts)) not in self.matrices:
            if (matrix := self._earlier.get(key)) is None:
                matrix = load_matrix(parts, self.device, self.dtype, self._quantize, is_table)
            self.matrices[key] = matrix
        return self.matrices[key]


def load_matrix(
    parts: Sequence[stored.Tensor],
    device: torch.device,
    dtype: torch.dtype,
    quantize: str | None,
    is_table: bool,
) -> Matrix:
    """A table embeds or predicts tokens. At 4 bits those would cost the most accuracy."""
    outputs, inputs = sum(part.shape[0] for part in parts), parts[0].shape[1]
    saved, *others = {part.dtype for part in parts}
    is_kept = saved in four_bit.TABLES and not others and dtype != torch.float32
    kind = saved if is_kept else quantize and ("INT8" if is_table else quantize.upper())
    matrix: Matrix
    if kind:
        matrix = Quantized.empty(outputs, inputs, kind, device)
    else:
        matrix = torch.empty(outputs, inputs, dtype=dtype, device=device)
    done = 0
    count = max(1, _READ_WEIGHTS // inputs)
    for part in parts if device.type != "meta" else ():
        read_as = "F32" if part.dtype in four_bit.TABLES and not is_kept else part.dtype
        for first in range(0, part.shape[0], count):
            values = stored.convert(part.read(first, first + count), part.dtype, read_as)
            rows = from_stored(values, read_as).to(device)
            if isinstance(matrix, Quantized):
                matrix.fill(done, rows)
            else:
                matrix[done : done + len(rows)] = rows
            done += len(rows)
    return matrix
