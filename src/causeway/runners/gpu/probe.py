"""The self-check's process. It tries each backend in turn, on a few layers with random weights."""

import math
import pickle
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from causeway.base.sampling import Sampling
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
from causeway.runners.gpu.operations import REFERENCE, Operations, has_fast_dot, triton_operations
from causeway.runners.gpu.runner import GpuRunner
from causeway.runners.gpu.tensors import Loader, Router
from causeway.runners.plan import capacity_for
from causeway.runners.torch.processors import Row
from causeway.runners.torch.sampler import Answers
from causeway.runners.torch.slots import Slots
from causeway.runners.torch.transfer import Upload

_VOCABULARY = 256
_LONG = 2048  # tokens of a prefill, whose attention is not split and whose products go to cuBLAS
_MANY = 64  # sequences that decode beside it, so that only its keys are split
_SHORT = 40  # tokens that the steps around that prefill add to its sequence, at most
_NOISE = np.random.default_rng(0).standard_normal(1_000_003, np.float32)


@dataclass(frozen=True)
class _RandomTensor(Tensor):
    shift: int

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        shape = (min(stop or self.shape[0], self.shape[0]) - start, *self.shape[1:])
        values = np.resize(np.roll(_NOISE, self.shift + 7 * start), shape)
        return values / np.float32(math.sqrt(shape[1])) if shape[1:] else 1 + values / 10


class RandomWeights(Weights):
    def take(self, name: str, *shape: int) -> Tensor:
        self.tensors[name] = _RandomTensor("F32", shape, 9973 * len(self.tensors))
        return self.tensors[name]


def steps_for(program: Program) -> list[tuple[int, ...]]:
    """Return the tokens of each sequence in each step: decodes, drafts, prefills and mixtures."""
    long = min(_LONG, program.context - _SHORT)
    return [(3, 2), (1,), (30, 1, 12), (1, 1, 1), (long,), (1,) * _MANY, (3, 2), (1,)]


def abridged(program: Program) -> Program:
    """Keep one branch of each kind and a small vocabulary, which run the model's own kernels."""
    kinds: dict[str, list[Operation]] = {}
    branch: list[Operation] = []
    for op in program.operations:
        if isinstance(op, Embed):
            op = replace(op, rows=_VOCABULARY)
        elif isinstance(op, Attend):
            op = replace(op, window=min(op.window, _LONG // 2))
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


def _choices(run: Operations, device: torch.device) -> Iterator[NDArray[np.float32]]:
    """Choose experts and tokens from given scores, as rounding in a layer could change a choice."""
    scores = torch.from_numpy(_NOISE[:40_000].reshape(8, -1) * 3).to(device)
    for sigmoid in (False, True):
        router = Router(4, True, sigmoid, scores[0, 40:80] * sigmoid, scores[0, 80:120])
        yield torch.cat(run.route(scores[:, :40], router), 1).float().cpu().numpy()
    slots, upload = Slots(len(scores), BLOCK, device), Upload()
    slots.draw_from_nucleus = run.draw_from_nucleus
    sampling = Sampling(temperature=1.5, top_k=0, top_p=0.5)
    for slot in range(len(scores)):
        slots.open(slot, SequenceParams(1, 1, sampling, seed=slot), (), ())
    rows = [Row(slot, held.params, 1, Query()) for slot, held in slots.items()]
    answers = Answers(slots, rows, upload)
    upload.send(device)
    yield (answers.compute(scores, scores)[0][:, None] % 64).float().cpu().numpy()


def _results(network: Network, backend: KernelBackend) -> Iterator[NDArray[np.float32]]:
    run = (
        REFERENCE
        if backend is KernelBackend.TORCH
        else triton_operations(has_fast_dot(network.device))
    )
    yield from _choices(run, network.device)
    steps = steps_for(network.program)
    ends = [sum(column) for column in zip_longest(*steps, fillvalue=0)]
    # Each sequence's blocks are scattered, so that a wrong table shows.
    free = np.random.default_rng(0).permutation(sum(map(blocks_for, ends))).tolist()
    capacity = Capacity(_VOCABULARY, max(ends), len(free), sequences=len(ends))
    tables = [[free.pop() for _ in range(blocks_for(end))] for end in ends]
    capacity = capacity_for(network.program, capacity)
    network.resize_cache(capacity.blocks + 1, capacity.sequences + 1)
    runner = GpuRunner(network, run, capacity, use_graphs=backend is KernelBackend.GRAPHS)
    for slot in range(len(ends)):
        runner.open(slot, SequenceParams(capacity.context, 0, keep_logits=True), (), ())
    lengths = [0] * len(ends)
    for step in steps:
        chunks = []
        for slot, added in enumerate(step):
            start = lengths[slot]
            lengths[slot] += added
            tokens = tuple((at * at + slot) % _VOCABULARY for at in range(start, lengths[slot]))
            blocks = tables[slot][start // BLOCK : blocks_for(lengths[slot])]
            chunks.append(Chunk(slot, start, tokens, tuple(blocks), (Query(0),) * min(added, 3)))
        yield np.array([output.logits for output in runner.launch(chunks).collect()])


def check(trial: Trial) -> Iterator[KernelBackend]:
    """Yield each backend that passes, and end the process at the first that does not."""
    model = Model(abridged(trial.program), RandomWeights({}), {})
    dtype = getattr(torch, trial.dtype)
    network = Network(model, Loader(model, torch.device(trial.device), dtype, trial.quantize))
    expected = list(_results(network, KernelBackend.TORCH))
    if not all(np.isfinite(part).all() for part in expected):
        sys.exit("their results are not finite")
    yield KernelBackend.TORCH
    tolerance = (1e-3 if dtype == torch.float32 else 0.05) * expected[-1].std()
    for backend in (
        backend for backend in KernelBackend if KernelBackend.TORCH < backend <= trial.highest
    ):
        for found, wanted in zip(_results(network, backend), expected, strict=True):
            if not np.sqrt(np.square(found - wanted).mean(1)).max() <= tolerance:
                sys.exit("their results differ from PyTorch's")
        yield backend


def main() -> None:
    for passed in check(pickle.load(sys.stdin.buffer)):
        print(f"{PASSED}{passed.name}", flush=True)


if __name__ == "__main__":
    main()
