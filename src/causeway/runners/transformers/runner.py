"""Loading a model onto its devices, and stepping it."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from causeway.base import machine
from causeway.base.options import Options
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.checkpoint.config import steady_rope_length
from causeway.runners.base import Capacity, Chunk, Pick
from causeway.runners.budget import GPU_SHARE, Needs, plan_cache, require_room
from causeway.runners.torch.devices import check_device, free_memory
from causeway.runners.torch.sampler import Answers
from causeway.runners.torch.transfer import Upload, download
from causeway.runners.transformers.attention import Layout, PagedAttention
from causeway.runners.transformers.forward import Forward, Solo
from causeway.runners.transformers.loading import explained, load_model, survey
from causeway.runners.transformers.selfcheck import SelfCheck, paging_obstacle

logger = logging.getLogger("causeway")

_LOGIT_ROWS = 128  # widened to float32 at a time


@dataclass
class _Pass:
    """One call of the model, and the answers to its chunks' queries."""

    indices: list[int]  # of its chunks in the step
    inputs: Layout | Solo
    answers: list[Answers]


class TorchRunner:
    def __init__(self, checkpoint: Checkpoint, options: Options, device: str) -> None:
        check_device(device)
        needs = survey(checkpoint, options, device)
        require_room(needs.weight_bytes, free_memory(device))
        threads = options.threads or machine.usable_cores()
        torch.set_num_threads(threads)
        model = self.model = load_model(checkpoint, options, device)
        self._adapters = None
        if checkpoint.adapters:
            from causeway.runners.transformers.adapters import Adapters

            self._adapters = Adapters(model, checkpoint.adapters)
        table = model.get_input_embeddings().weight
        self.device = torch.device(device) if table.is_meta else table.device
        self._forward = Forward(model)

        steady = steady_rope_length(checkpoint.config)
        with explained(checkpoint.folder.name), torch.inference_mode():
            check = SelfCheck(model, self._forward, self.device, len(table))
            obstacle = paging_obstacle(model) or check.try_paging()
            if obstacle or steady:
                check.try_own_cache()
        context, blocks = self._plan(options, needs)
        if not obstacle:
            self._forward.use(PagedAttention(blocks))
        self.capacity = Capacity(
            min(len(table), check.vocabulary),
            context,
            blocks,
            step_tokens=512 if device == "cpu" else 2048,
            sequences=16 if obstacle else 64 if device == "cpu" else 256,
            paged_length=0 if obstacle else steady,
        )
        self.description = (
            f"torch runner, {_places(model, device)}, {threads} thread{'s' * (threads > 1)}, "
            f"{str(model.dtype).removeprefix('torch.')}, "
            + (f"one sequence at a time (as {obstacle})" if obstacle else "paged")
        )

    def _plan(self, options: Options, needs: Needs) -> tuple[int, int]:
        """Size the cache by the device that has room for the fewest blocks."""
        attention = self._forward.attention
        sizes = attention.block_bytes() if attention else {self.device: needs.block_bytes}
        needs = replace(needs, block_bytes=sum(sizes.values()))
        spare = (
            min(free_memory(device) // size for device, size in sizes.items()) * needs.block_bytes
        )
        return plan_cache(options, needs, spare, None if self.device.type == "cpu" else GPU_SHARE)

    @torch.inference_mode()
    def step(self, chunks: Sequence[Chunk]) -> list[Pick]:
        upload = Upload()
        passes = [self._prepare(chunks, indices, upload) for indices in self._split(chunks)]
        upload.send(self.device)
        results = [tensors for one in passes for tensors in self._run(chunks, one)]
        arrays = iter(
            download([tensor for tensors in results for tensor in tensors]) if results else ()
        )
        found: dict[int, list[Pick]] = {}
        for one in passes:
            picks = (p for a in one.answers for p in a.read([next(arrays) for _ in results[0]]))
            for index in one.indices:
                found[index] = [next(picks) for _ in chunks[index].queries]
        return [pick for index in range(len(chunks)) for pick in found[index]]

    def _split(self, chunks: Sequence[Chunk]) -> Iterator[list[int]]:
        """The chunks that can share each call of the model."""
        mix = not self._adapters or self._adapters.mix
        shared: dict[int, list[int]] = {}
        for index in sorted(range(len(chunks)), key=lambda index: chunks[index].adapter):
            if chunks[index].memo is None:
                shared.setdefault(0 if mix else chunks[index].adapter, []).append(index)
            else:
                yield [index]
        yield from shared.values()

    def _prepare(self, chunks: Sequence[Chunk], indices: list[int], upload: Upload) -> _Pass:
        members = [chunks[index] for index in indices]
        queries = [query for chunk in members for query in chunk.queries]
        tiles = (queries[row : row + _LOGIT_ROWS] for row in range(0, len(queries), _LOGIT_ROWS))
        inputs = Layout(members, upload) if members[0].memo is None else Solo(members[0], upload)
        return _Pass(indices, inputs, [Answers(tile, upload) for tile in tiles])

    def _run(self, chunks: Sequence[Chunk], one: _Pass) -> list[list[torch.Tensor]]:
        if self._adapters:
            self._adapters.select([chunks[index] for index in one.indices])
        forward, inputs = self._forward, one.inputs
        logits = forward.paged(inputs) if isinstance(inputs, Layout) else forward.solo(inputs)
        tiles = logits[:, : self.capacity.vocabulary].split(_LOGIT_ROWS)
        return [answers.compute(tile) for answers, tile in zip(one.answers, tiles, strict=False)]


def _places(model: Any, device: str) -> str:
    placed = set((getattr(model, "hf_device_map", None) or {"": device}).values())
    names = sorted(f"cuda:{place}" if isinstance(place, int) else str(place) for place in placed)
    if device != "cpu" and {"cpu", "disk"} & placed:
        logger.warning("part of the model does not fit on the GPU, and will be slow")
    return " and ".join(names)
