"""Counts of a GPU step that need no GPU: its launches a layer, and its memory for each token.

The step runs on the meta device, at a real model's sizes, with Triton's launches only noted.
"""

import contextlib
import weakref
from collections.abc import Mapping
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from causeway.checkpoint.tensors import Tensor
from causeway.models.families import describe
from causeway.models.model import Model
from causeway.models.weights import Weights
from causeway.runners.base import BLOCK, Chunk, Query, SequenceParams, blocks_for
from causeway.runners.gpu.forward import Network
from causeway.runners.gpu.kernels import launcher
from causeway.runners.gpu.operations import Operations, triton_operations
from causeway.runners.gpu.tensors import Loader
from causeway.runners.states import StateUse
from causeway.runners.torch.layout import StagedLayout
from causeway.runners.torch.slots import Slots
from causeway.runners.torch.transfer import Upload
from testbed.shapes import SHAPES

META = torch.device("meta")
QWEN_7B = SHAPES["qwen2.5-7b"]


class _Absent(Tensor):
    def read(self, start: int = 0, stop: int | None = None) -> Any:
        return torch.zeros(self.shape).numpy()  # only norms and biases are read


class _AbsentWeights(Weights):
    def take(self, name: str, *shape: int) -> Tensor:
        return _Absent("F32", shape)


def meta_network(config: Mapping, dtype: torch.dtype, quantize: str | None = None) -> Network:
    model = Model(describe(config), _AbsentWeights({}), {})
    network = Network(model, Loader(model, META, dtype, quantize))
    network.resize_cache(4096, 257)
    return network


class Tally(TorchDispatchMode):
    """Counts operations that would launch a kernel, and the most memory that was held at once."""

    def __init__(self) -> None:
        super().__init__()
        self.triton: list[tuple[Any, tuple, dict]] = []  # kernel, arguments or dtypes, constants
        self.launches = self.peak = self._held = 0

    def note(self, kernel: Any, grid: tuple, *arguments: Any, **constants: Any) -> None:
        kinds = tuple(one.dtype if torch.is_tensor(one) else one for one in arguments)
        self.triton.append((kernel, kinds, constants))
        self.launches += 1

    def __torch_dispatch__(self, operation: Any, types: Any, args: tuple = (), kwargs: Any = None):
        result = operation(*args, **(kwargs or {}))
        self.launches += not operation.is_view and "empty" not in operation.name()
        if not operation.is_view and not operation._schema.is_mutable:
            for tensor in filter(torch.is_tensor, tree_leaves(result)):
                self._add(tensor.nbytes)
                weakref.finalize(tensor.untyped_storage(), self._add, -tensor.nbytes)
        return result

    def _add(self, size: int) -> None:
        self._held += size
        self.peak = max(self.peak, self._held)


def tally_step(
    network: Network, run: Operations, pieces: list[tuple[int, int]], draws: bool = False
) -> Tally:
    """`pieces` has each sequence's cached and new tokens. It counts the head too."""
    chunks = []
    for slot, (start, count) in enumerate(pieces):
        blocks = (0,) * (blocks_for(start + count) - start // BLOCK)
        chunks.append(Chunk(slot, start, (0,) * count, blocks, (Query(),)))
    slots = Slots(len(pieces), 2**15, META)
    for chunk in chunks:
        slots.open(chunk.slot, SequenceParams(1, 1), (), ())
    states = [StateUse(c.slot, c.start, c.start + len(c.tokens), 0, -1) for c in chunks]
    states = states if network.recurrences else []
    staged = StagedLayout(slots, chunks, upload := Upload(), network.tile_tokens(run), states)
    upload.send(META)
    layout = staged.arrive()
    with contextlib.ExitStack() as stack:
        tally = stack.enter_context(Tally())
        stack.enter_context(mock.patch.object(launcher, "launch", tally.note))
        logits = network.logits(run, network.hidden_states(run, layout, slots), slots.adapters)
        if draws:
            floats = logits.float()
            run.draw_from_nucleus(floats, floats, floats, floats.long())
    return tally


def launches_a_layer(config: Mapping, quantize: str | None, pieces: list[tuple[int, int]]) -> float:
    layers = "n_layer" if config["model_type"] == "gpt2" else "num_hidden_layers"
    run = triton_operations(fast_dot=True)
    few, more = (
        tally_step(meta_network({**config, layers: count}, torch.bfloat16, quantize), run, pieces)
        for count in (4, 16)
    )
    return (more.launches - few.launches) / 12
