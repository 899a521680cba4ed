"""Loading a model onto its devices, and stepping it."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch

from causeway.base import machine
from causeway.checkpoint.config import static_rope_length
from causeway.runners.base import Capacity, Chunk, Draft, SequenceParams
from causeway.runners.plan import Plan
from causeway.runners.torch.devices import free_memory, working_on
from causeway.runners.torch.layout import StagedLayout
from causeway.runners.torch.processors import rows_of
from causeway.runners.torch.sampler import LOGIT_ROWS, Answers, DeviceStep
from causeway.runners.torch.slots import Slots
from causeway.runners.torch.transfer import Upload
from causeway.runners.transformers.attention import PagedAttention
from causeway.runners.transformers.forward import Forward
from causeway.runners.transformers.loading import explained, load_model
from causeway.runners.transformers.selfcheck import SelfCheck, paging_obstacle, with_triton

if TYPE_CHECKING:  # it needs PEFT
    from causeway.runners.transformers.adapters import Adapters

logger = logging.getLogger("causeway")


@dataclass
class _Pass:
    """One call of the model, and the answers to its chunks' queries."""

    chunks: list[Chunk]
    staged: StagedLayout
    answers: list[Answers]


class _Handover:
    """A model for the next runner of its base. It is given once, as adapters change it in place."""

    def __init__(self, model: Any, adapters: "Adapters | None") -> None:
        self._model = model
        self._adapters = adapters

    def take(self) -> Any:
        if self._adapters:
            self._adapters.remove()
        model = self._model
        self._model = self._adapters = None
        return model


class TransformersRunner:
    draft: Draft | None = None

    def __init__(self, plan: Plan) -> None:
        checkpoint = plan.checkpoint
        options = plan.options
        device = plan.device
        plan.spare()  # refuses a model that cannot fit, before its weights are fetched
        threads = options.threads or machine.usable_cores()
        torch.set_num_threads(threads)
        model = self.model = (plan.reused and plan.reused.take()) or load_model(
            checkpoint, options, device
        )
        if rows := checkpoint.edits.vocabulary:
            model.resize_token_embeddings(rows)
        self.dtype: torch.dtype = model.dtype
        self._adapters = None
        if checkpoint.adapters:
            from causeway.runners.transformers.adapters import Adapters

            self._adapters = Adapters(model, checkpoint.adapters)
        is_intact = not (0 in checkpoint.adapters and checkpoint.adapters[0].changes_base)
        self.loaded_weights = plan.holding(_Handover(model, self._adapters)) if is_intact else None
        table = model.get_input_embeddings().weight
        self.device = torch.device(device) if table.is_meta else table.device
        self._forward = Forward(model)

        static_length = static_rope_length(checkpoint.config)
        with explained(checkpoint.folder.name), working_on(self.device):
            check = SelfCheck(model, self._forward, self.device, len(table))
            attention = PagedAttention(blocks=2)
            obstacle = paging_obstacle(model) or check.try_paging(attention)
            if not obstacle:
                attention = with_triton(model, check, attention) or attention
                self._forward.use(attention)
            if obstacle or static_length:
                check.try_private_cache()
        context, blocks = self._size_cache(plan)
        if not obstacle:
            self._forward.use(attention.resized(blocks))
        self._tile_tokens = attention.tile_tokens()
        self.capacity = Capacity(
            min(len(table), check.vocabulary),
            context,
            blocks,
            step_tokens=512 if device == "cpu" else 2048,
            sequences=16 if obstacle else 64 if device == "cpu" else 256,
            step_overhead_rows=(2 if device == "cpu" else 48)
            * (options.speculate and not obstacle),
            short_length=0 if obstacle else static_length,
            pages_long=False,
            width=table.shape[-1],
        )
        self._slots = Slots(self.capacity.sequences, context, self.device)
        self.description = (
            f"torch runner, {_places(model, device)}, {threads} thread{'s' * (threads > 1)}, "
            f"{str(model.dtype).removeprefix('torch.')}, "
            + (f"one sequence at a time (as {obstacle})" if obstacle else "paged")
        )
        if self._tile_tokens:
            self.description += ", with Triton's attention"
        if device != "mps" and options.runner == "auto":
            self.description += f" (not native, as {plan.reason})"

    def _size_cache(self, plan: Plan) -> tuple[int, int]:
        """By the device that has room for the fewest blocks."""
        attention = self._forward.attention
        sizes = attention.block_bytes() if attention else {self.device: plan.needs.block_bytes}
        needs = replace(plan.needs, block_bytes=sum(sizes.values()))
        fitting = min(free_memory(device) // size for device, size in sizes.items())
        return replace(plan, needs=needs).cache(spare=fitting * needs.block_bytes)

    def open(
        self, slot: int, params: SequenceParams, tokens: Sequence[int], blocks: Sequence[int]
    ) -> None:
        with working_on(self.device):
            self._slots.open(slot, params, tokens, blocks)

    def restore(self, slot: int, snapshot: int, length: int) -> None:
        pass

    def close(self, slot: int) -> None:
        self._slots.pop(slot, None)

    def launch(self, chunks: Sequence[Chunk]) -> DeviceStep:
        with working_on(self.device):
            return self._launch(chunks)

    def _launch(self, chunks: Sequence[Chunk]) -> DeviceStep:
        upload = Upload()
        passes = [self._prepare(members, upload) for members in self._split(chunks)]
        upload.send(self.device)
        results = [tensors for one in passes for tensors in self._run(one)]

        ran = [chunk for one in passes for chunk in one.chunks]
        starts = accumulate((len(chunk.queries) for chunk in ran), initial=0)
        first_row = {chunk.slot: start for chunk, start in zip(ran, starts, strict=False)}
        order = [first_row[chunk.slot] + n for chunk in chunks for n in range(len(chunk.queries))]
        return DeviceStep(
            self.device, [tile for one in passes for tile in one.answers], results, order
        )

    def _is_paged(self, chunk: Chunk) -> bool:
        return not self._slots[chunk.slot].params.is_long

    def _adapter_of(self, chunk: Chunk) -> int:
        return self._slots[chunk.slot].params.adapter

    def _split(self, chunks: Sequence[Chunk]) -> Iterator[list[Chunk]]:
        """The chunks that can share each call of the model."""
        mix = not self._adapters or self._adapters.mix
        shared: dict[int, list[Chunk]] = {}
        for chunk in sorted(chunks, key=self._adapter_of):
            if self._is_paged(chunk):
                shared.setdefault(0 if mix else self._adapter_of(chunk), []).append(chunk)
            else:
                yield [chunk]
        yield from shared.values()

    def _prepare(self, chunks: list[Chunk], upload: Upload) -> _Pass:
        slots = self._slots
        staged = StagedLayout(slots, chunks, upload, self._tile_tokens)
        return _Pass(chunks, staged, Answers.in_tiles(slots, rows_of(slots, chunks), upload))

    def _run(self, one: _Pass) -> list[list[torch.Tensor]]:
        if self._adapters:
            self._adapters.select([(self._adapter_of(c), len(c.tokens)) for c in one.chunks])
        layout = one.staged.arrive()
        if self._is_paged(one.chunks[0]):
            logits = self._forward.paged(layout)
        else:
            logits = self._forward.unpaged(self._slots, one.chunks[0])
        tiles = logits[:, : self.capacity.vocabulary].split(LOGIT_ROWS)
        hidden = self._forward.hidden
        states = (logits[:, :0] if hidden is None else hidden).split(LOGIT_ROWS)
        return [
            answers.compute(*tile)
            for answers, *tile in zip(one.answers, tiles, states, strict=False)
        ]


def _places(model: Any, device: str) -> str:
    placed = set((getattr(model, "hf_device_map", None) or {"": device}).values())
    names = sorted(f"cuda:{place}" if isinstance(place, int) else str(place) for place in placed)
    if device != "cpu" and {"cpu", "disk"} & placed:
        logger.warning("part of the model does not fit on the GPU, and will be slow")
    return " and ".join(names)
