"""The self-check's process. It tries each backend in turn, on a few layers with random weights."""

import math
import pickle
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from causeway.checkpoint.tensors import Tensor
from causeway.models.model import Model
from causeway.models.program import (
    Attend,
    Embed,
    Experts,
    Linear,
    Operation,
    Program,
    Value,
    Vector,
)
from causeway.models.weights import Weights
from causeway.runners.base import BLOCK, Capacity, Chunk, Query, SequenceParams, blocks_for
from causeway.runners.gpu.backends import PASSED, KernelBackend, Trial
from causeway.runners.gpu.forward import Network
from causeway.runners.gpu.operations import REFERENCE, has_fast_dot, triton_operations
from causeway.runners.gpu.runner import GpuRunner
from causeway.runners.gpu.tensors import Loader
from causeway.runners.plan import capacity_for

_VOCABULARY = 256
_SEQUENCE_BLOCKS = 6
# The tokens of each sequence in each step: a prefill, a mixed step, decodes, and a verify step.
_STEPS = ((75, 1, 30), (40, 1, 1), (1, 1, 1), (1,), (3, 2))
_NOISE = np.random.default_rng(0).standard_normal(1_000_003, np.float32)


@dataclass(frozen=True)
class _RandomTensor(Tensor):
    shift: int

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        shape = (min(stop or self.shape[0], self.shape[0]) - start, *self.shape[1:])
        values = np.resize(np.roll(_NOISE, self.shift + 7 * start), shape)
        return values / np.float32(math.sqrt(shape[1])) if shape[1:] else 1 + values / 10


class _RandomWeights(Weights):
    def take(self, name: str, *shape: int) -> Tensor:
        self.tensors[name] = _RandomTensor("F32", shape, 9973 * len(self.tensors))
        return self.tensors[name]


def abridged(program: Program) -> Program:
    """Keep one branch of each kind and a small vocabulary, which run the model's own kernels."""
    kinds: dict[str, list[Operation]] = {}
    branch: list[Operation] = []
    for op in program.operations:
        if isinstance(op, Embed):
            op = replace(op, rows=_VOCABULARY)
        elif isinstance(op, Experts):  # all that are kept are chosen, so rounding changes no choice
            count = len(experts := op.experts[:2])
            vectors: dict[str, Any] = {
                key: replace(v, size=count) for key, v in vars(op).items() if isinstance(v, Vector)
            }
            op = replace(
                op, experts=experts, chosen=count, scores=replace(op.scores, width=count), **vectors
            )
        branch.append(op)
        if op.target == program.output:
            kinds.setdefault(re.sub(r"\.\d+\.|(scale|first)=[^,]*", "", repr(branch)), branch)
            branch = []
    operations = [op for branch in kinds.values() for op in branch]
    stored = {
        (op.head_size, op.key_heads): n
        for n, op in enumerate(op for op in operations if isinstance(op, Attend))
        if op.shares is None
    }
    operations = [
        replace(op, shares=stored[op.head_size, op.key_heads])
        if isinstance(op, Attend) and op.shares is not None
        else op
        for op in operations
    ]
    logits = Value("logits", _VOCABULARY)
    head = program.head or Linear(program.output, logits, {})
    return replace(
        program,
        operations=operations,
        head=replace(head, target=logits, parts={"head": _VOCABULARY}),
        tied=False,
    )


def _logits(network: Network, backend: KernelBackend) -> Iterator[NDArray[np.float32]]:
    run = (
        REFERENCE
        if backend is KernelBackend.TORCH
        else triton_operations(has_fast_dot(network.device))
    )
    count = max(map(len, _STEPS))
    capacity = Capacity(
        _VOCABULARY, _SEQUENCE_BLOCKS * BLOCK, count * _SEQUENCE_BLOCKS, sequences=8
    )
    capacity = capacity_for(network.program, capacity)
    network.resize_cache(capacity.blocks + 1, capacity.sequences + 1)
    runner = GpuRunner(network, run, capacity, use_graphs=backend is KernelBackend.GRAPHS)
    for slot in range(count):
        runner.open(slot, SequenceParams(capacity.context, 0, keep_logits=True), (), ())
    lengths = [0] * count
    for step in _STEPS:
        chunks = []
        for slot, added in enumerate(step):
            start = lengths[slot]
            lengths[slot] += added
            tokens = tuple((at * at + slot) % _VOCABULARY for at in range(start, lengths[slot]))
            # The sequences' blocks are interleaved, so that a wrong table shows.
            blocks = range(slot, count * blocks_for(lengths[slot]), count)[start // BLOCK :]
            chunks.append(Chunk(slot, start, tokens, tuple(blocks), (Query(0),) * min(added, 3)))
        yield np.array([output.logits for output in runner.launch(chunks).collect()])


def check(trial: Trial) -> Iterator[KernelBackend]:
    """Yield each backend that passes, and end the process at the first that does not."""
    model = Model(abridged(trial.program), _RandomWeights({}), {})
    dtype = getattr(torch, trial.dtype)
    network = Network(model, Loader(model, torch.device(trial.device), dtype, trial.quantize))
    expected = np.concatenate(list(_logits(network, KernelBackend.TORCH)))
    if not np.isfinite(expected).all():
        sys.exit("their results are not finite")
    yield KernelBackend.TORCH
    tolerance = (1e-3 if dtype == torch.float32 else 0.05) * expected.std()
    for backend in (
        backend for backend in KernelBackend if KernelBackend.TORCH < backend <= trial.highest
    ):
        errors = np.concatenate(list(_logits(network, backend))) - expected
        if not np.sqrt(np.square(errors).mean(1)).max() <= tolerance:
            sys.exit("their results differ from PyTorch's")
        yield backend


if __name__ == "__main__":
    for passed in check(pickle.load(sys.stdin.buffer)):
        print(f"{PASSED}{passed.name}", flush=True)
