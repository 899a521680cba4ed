"""What the torch runner computes with on a CPU: the C++ kernels, with activations in float32."""

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from causeway.base.errors import UnsupportedError
from causeway.base.options import Options
from causeway.checkpoint import tensors as stored
from causeway.runners.base import BLOCK, Capacity, Chunk, SequenceParams
from causeway.runners.cpu.kernels import load_kernels
from causeway.runners.cpu.packing import PANEL, Packer, pad_rows
from causeway.runners.states import StateUse
from causeway.runners.torch.attention import Scoring
from causeway.runners.torch.layout import Layout
from causeway.runners.torch.recurrence import Convolution
from causeway.runners.transformers import openmp
from causeway.runners.transformers.kernels import Kernels, Product
from causeway.runners.transformers.layers import Layer, Layers

_CPU = torch.device("cpu")


class _Workspace(threading.local):
    """The kernels' threads and working memory. Each Python thread that runs them has its own."""

    def __init__(self, library: Any, threads: int, exact: bool) -> None:
        self.pool = library.Pool(threads, openmp.entry())
        self.operators = library.Operators(self.pool, exact)


class CpuKernels(Kernels):
    def __init__(self, options: Options, threads: int, exact: bool) -> None:
        super().__init__(_CPU, torch.float32, exact, options.quantize, packs_matrices=True)
        self._options = options
        self.library = load_kernels()[1]
        self.workspace = _Workspace(self.library, threads, self.exact)

    def pack(self, parts: Sequence[stored.Tensor], is_table: bool) -> Product:
        packer = Packer(self.library, self.workspace.pool, self._options)
        matrices, formats = zip(
            *(packer.pack_anew([p], False, is_table) for p in parts), strict=True
        )
        return _Product(self.workspace, matrices, formats[0], *parts[0].shape)

    def layers(self, capacity: Capacity) -> Layers:
        return _Layers(capacity, self)

    def for_towers(self) -> AbstractContextManager[Any]:
        return _TowerFunctions(self)

    def normalize(
        self, x: Tensor, weight: Tensor, offset: float, epsilon: float, bias: Tensor | None = None
    ) -> Tensor:
        """With a bias it is a layer norm, and otherwise an RMS norm."""
        rows, shifts = _array(x), None if bias is None else _array(bias)
        y = np.empty(rows.shape, np.float32)
        self.workspace.operators.normalize(rows, _array(weight), shifts, offset, epsilon, y)
        return torch.from_numpy(y)


class _TowerFunctions(TorchFunctionMode):
    """Quicker ways with the functions of a vision tower that PyTorch is slowest at."""

    def __init__(self, kernels: CpuKernels) -> None:
        super().__init__()
        self._kernels = kernels

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kernels = self._kernels
        match args, kwargs:
            case (x,), {"approximate": "tanh"} if func is functional.gelu:
                y = np.empty(x.shape, np.float32)
                gelu = kernels.library.Activation.GELU_TANH
                kernels.workspace.operators.activate(gelu, _array(x), y)
                return torch.from_numpy(y).to(x.dtype)
            case (x, (_,)), {"weight": Tensor(), "bias": Tensor()} if func is functional.layer_norm:
                weight, epsilon, bias = kwargs["weight"], kwargs["eps"], kwargs["bias"]
                return kernels.normalize(x, weight, 0, epsilon, bias).to(x.dtype)
            case (Tensor() as x, Tensor() as other), _ if func is Tensor.add and not kwargs:
                # A sum takes its first term's layout. Patches come transposed, which would
                # otherwise be handed down the residual stream and slow every layer.
                return x.add(other) if x.is_contiguous() else other.add(x)
        return func(*args, **(kwargs or {}))


def _array(x: Tensor) -> Any:
    """Each product empties the caches, and NumPy then reshapes far quicker than PyTorch does."""
    return x.numpy() if x.dtype is torch.float32 and not x.requires_grad else _array(x.data.float())


@dataclass(frozen=True)
class _Product:
    workspace: _Workspace
    matrices: tuple[Any, ...]
    format: str
    outputs: int
    inputs: int

    def _result(self, *rows: int) -> Any:
        return np.empty((*rows, self.outputs + -self.outputs % PANEL), np.float32)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        rows = _array(x)
        y = self._result(*rows.shape[:-1])
        added = None if bias is None else pad_rows(_array(bias))
        self.workspace.operators.multiply(
            self.matrices[0], rows.reshape(-1, self.inputs), y.reshape(-1, y.shape[-1]), added
        )
        return torch.from_numpy(np.ascontiguousarray(y[..., : self.outputs]))

    def rows(self, ids: Tensor) -> Tensor:
        y = torch.empty(len(ids), self.inputs)
        self.matrices[0].copy_rows(self.workspace.pool, ids.tolist(), y.numpy())
        return y

    def expert(self, number: int) -> Product:
        return replace(self, matrices=(self.matrices[number],))

    def grouped(self, x: Tensor, chosen: Tensor) -> Tensor:
        experts = chosen.flatten().numpy()
        order = experts.argsort(kind="stable")
        rows = _array(x)[order // (len(order) // len(x))]
        y = self._result(len(order))
        multiply = self.workspace.operators.multiply
        for expert, first, count in zip(*np.unique(experts[order], True, False, True), strict=True):
            multiply(self.matrices[expert], rows[first : first + count], y[first : first + count])
        return torch.from_numpy(y[order.argsort(), : self.outputs])

    def unpacked(self) -> Tensor:
        ids = torch.arange(self.outputs)
        return torch.stack([self.expert(n).rows(ids) for n in range(len(self.matrices))])


class _Layers(Layers):
    def __init__(self, capacity: Capacity, kernels: CpuKernels) -> None:
        super().__init__(capacity, kernels.run)
        self._kernels = kernels
        self._library = kernels.library
        self._cells = (capacity.sequences, capacity.snapshots)
        self._sequences: dict[int, Any] = {}
        self.normalize = kernels.normalize

    def open(
        self, slot: int, params: SequenceParams, tokens: Sequence[int], blocks: Sequence[int]
    ) -> None:
        self._sequences[slot] = self._library.Sequence(params, tokens, blocks)

    def begin(self, chunks: Sequence[Chunk], states: Sequence[StateUse], layout: Layout) -> None:
        super().begin(chunks, states, layout)
        sequences = [self._sequences[chunk.slot] for chunk in chunks]
        images = layout.images and layout.images.host
        self._kernels.workspace.operators.begin(sequences, chunks, states, images)

    def _call(self, kernel: str, layer: Any, inputs: Sequence[Tensor], *shape: int) -> Tensor:
        """Return [rows, heads, size], or [rows, size] for a `shape` of one number."""
        arrays = list(map(_array, inputs))
        y = np.empty((len(arrays[0]), *shape), np.float32)
        getattr(self._kernels.workspace.operators, kernel)(layer, arrays, y.reshape(len(y), -1))
        return torch.from_numpy(y)

    def _attention(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, shared: Any
    ) -> Layer:
        heads, key_heads, size = query.shape[1], key.shape[1], max(key.shape[2], value.shape[2])
        if size > self._library.MAX_HEAD_SIZE:
            raise UnsupportedError(f"its attention heads are {size} wide")
        exact = self._kernels.exact
        cache = shared or self._library.Cache(self.capacity.blocks, key_heads, size, exact)
        scale, window, cap, sinks, chunked = scoring
        layer = self._library.AttentionLayer(
            *(cache, heads, scale, window, chunked, cap),
            *([] if sinks is None else sinks.tolist(), not shared),
        )

        def run(*qkv: Tensor) -> Tensor:
            return self._call("attend", layer, qkv[:1] if shared else qkv, heads, qkv[2].shape[2])

        block_bytes = 2 * BLOCK * key_heads * (size + -size % PANEL) * (4 if exact else 2)
        return Layer(run, _CPU, 0 if shared else block_bytes, cache=cache)

    def _convolution(self, settings: Convolution) -> Layer:
        weight, bias, activation = settings
        taps, channels = weight.shape
        layer = self._library.Convolution(
            *(*self._cells, taps, weight.flatten().tolist(), [] if bias is None else bias.tolist()),
            self._library.Activation[activation],
        )
        return Layer(
            lambda x: self._call("convolve", layer, [x[:, None]], channels),
            _CPU,
            state_bytes=4 * (taps - 1) * channels,
            copy_state=layer.states.copy,
        )

    def _delta_rule(self, inputs: list[Tensor], corrects: bool) -> Layer:
        (key_heads, key_size), (heads, value_size) = (one.shape[1:] for one in inputs[1:3])
        sizes = (key_heads, heads, key_size, value_size)
        by_key = inputs[4].shape[2] > 1
        layer = self._library.DeltaRule(*self._cells, *sizes, corrects, by_key, [], [])
        return Layer(
            lambda inputs: self._call("recur", layer, inputs, heads * value_size),
            _CPU,
            state_bytes=4 * heads * key_size * value_size,
            copy_state=layer.states.copy,
        )
