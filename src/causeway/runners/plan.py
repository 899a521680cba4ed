"""A runner's plan for a checkpoint, and how it divides memory between weights and KV cache."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from causeway.base.errors import LoadError
from causeway.base.machine import format_bytes
from causeway.base.options import Options
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.models.program import Program
from causeway.runners.base import BLOCK, Capacity, LoadedWeights, blocks_for, blocks_spanned

logger = logging.getLogger("causeway")

_WORKING_MEMORY = 256 * 2**20  # activations, logits and the interpreter
_GPU_WORKING_MEMORY = 2**30  # and the CUDA context
_USEFUL_CONTEXT = 2048
_USUAL_TOKENS = 2**17  # a cache larger than this, or than one context, must be asked for
_CONTEXT_BEFORE_OTHERS = 2**15  # that comes before leaving half of a GPU to a program's next model
_LEAST_PREFIX_CACHE = 256 * 2**20
_STATE_SHARE = 1 / 3  # of the memory beside the weights, at most
_LEAST_SNAPSHOTS = 16
_MOST_SNAPSHOTS = 256
_BOOKKEEPING_BYTES = 2**14  # that a block counts for, in a model with no attention
_MOST_GAIN = 16  # in blocks, from keeping only windows. It binds where every layer slides.
_USUAL = Capacity(0, 0, 0)
_GPU_SHARE = 0.75  # of the memory beside the weights; the rest is for activations and logits


def capacity_for(program: Program, capacity: Capacity) -> Capacity:
    """Fill in what a native runner's capacity takes from its program."""
    return replace(
        capacity,
        vocabulary=program.vocabulary,
        width=program.output.width,
        has_head=program.head is not None,
        short_length=program.short_length,
        has_state=program.state_bytes > 0,
    )


@dataclass(frozen=True)
class Needs:
    weight_bytes: int
    block_bytes: int
    context: int  # the model's own
    state_bytes: int = 0  # of one sequence's recurrent state
    window: int = 0  # of the sliding layers, if they need keep no more
    window_bytes: int = 0  # their part of `block_bytes`
    by_library: bool = False  # transformers reads and places the weights, and we pack none

    def cache_bytes(self, blocks: int, window_pages: int) -> int:
        without_pages = blocks - window_pages if window_pages else 0
        return blocks * self.block_bytes - without_pages * self.window_bytes


@dataclass(frozen=True)
class Plan:
    """Made from the config alone, before any weights are read."""

    checkpoint: Checkpoint
    options: Options
    runner: str  # as the `runner` option names it
    reason: str
    device: str
    needs: Needs
    free: int  # bytes, on the device
    draft: "Plan | None" = None  # of a `draft_model`, whose memory is counted in `needs`
    reused: Any = None  # the `weights` of a `LoadedWeights`, whose memory is counted in `free`

    def taking_over(self, loaded_weights: Sequence[LoadedWeights]) -> "Plan":
        for loaded in loaded_weights:
            if (loaded.runner, loaded.device) == (self.runner, self.device):
                return replace(self, free=self.free + loaded.size, reused=loaded.weights)
        return self

    def holding(self, weights: Any) -> LoadedWeights:
        drafts = self.draft.needs.weight_bytes if self.draft else 0
        return LoadedWeights(self.runner, self.device, self.needs.weight_bytes - drafts, weights)

    def with_draft(self, draft: "Plan") -> "Plan":
        needs = replace(
            self.needs,
            weight_bytes=self.needs.weight_bytes + draft.needs.weight_bytes,
            block_bytes=self.needs.block_bytes + draft.needs.block_bytes,
            state_bytes=self.needs.state_bytes + draft.needs.state_bytes,
        )
        return replace(self, needs=needs, draft=draft)

    @property
    def draft_name(self) -> str:
        draft = self.checkpoint.draft
        return draft.folder.name if draft else "its own weights in int4"

    @property
    def draft_cost(self) -> float:
        """The cost of a draft step over that of a model step, going by the bytes that they read."""
        drafts = self.draft.needs.weight_bytes if self.draft else 0
        return drafts / (self.needs.weight_bytes - drafts)

    @property
    def _needed(self) -> int:
        working = _WORKING_MEMORY if self.device == "cpu" else _GPU_WORKING_MEMORY
        return self.needs.weight_bytes + working

    def fits(self) -> bool:
        """Whether there is room for the weights and a useful context."""
        context = self.options.max_context or min(self.needs.context, _USEFUL_CONTEXT)
        return self._needed + blocks_for(context) * self.needs.block_bytes < self.free

    def spare(self) -> int:
        """The memory that is left once the weights are loaded."""
        needed = self._needed
        if needed >= self.free:
            raise LoadError(
                f"the model needs {format_bytes(needed)} of memory and "
                f"{format_bytes(self.free)} is free: use a machine with more, a smaller model, "
                "or quantize"
            )
        return self.free - needed

    def divide(
        self, capacity: Capacity = _USUAL, spare: int | None = None, share: float = _GPU_SHARE
    ) -> Capacity:
        """Share the spare memory between recurrent states and the KV cache. One context fits.

        `spare` is the free memory as measured after loading, in place of the estimate. On a GPU,
        the cache takes at most that `share` of it.
        """
        options, needs = self.options, self.needs
        if options.max_context and options.max_context > needs.context:
            raise LoadError(
                f"max_context is {options.max_context}, but the model has only {needs.context} "
                "positions: lower it or leave it out"
            )
        spare = self.spare() if spare is None else spare
        sequences, snapshots = self._states(spare, capacity.sequences)
        spare -= (sequences + snapshots) * needs.state_bytes
        context = options.max_context or needs.context
        capacity = replace(capacity, context=context, sequences=sequences, snapshots=snapshots)
        capacity = self._with_windows(capacity, self._blocks(spare, blocks_for(context), share))
        capacity = replace(capacity, idle_blocks=self._idle_blocks())
        blocks, pages = capacity.blocks, capacity.window_pages
        if blocks >= blocks_for(context):
            return capacity
        shortfall = (
            f"a context of {context} tokens needs "
            f"{format_bytes(needs.cache_bytes(blocks_for(context), pages))} of KV cache, and there "
            f"is {format_bytes(needs.cache_bytes(blocks, pages))}"
        )
        if options.max_context or not blocks:
            raise LoadError(f"{shortfall}: lower max_context, or raise kv_cache_memory")
        logger.warning("%s, so the context is %d", shortfall, blocks * BLOCK)
        return replace(capacity, context=blocks * BLOCK)

    def _with_windows(self, capacity: Capacity, whole: int) -> Capacity:
        """Spend the memory of `whole` blocks, with no more on sliding layers than they can use."""
        needs, wanted = self.needs, blocks_for(capacity.context)
        span, step = blocks_spanned(needs.window), blocks_for(capacity.step_tokens)
        if not needs.window or min(whole, wanted) <= span + step:
            return replace(capacity, blocks=whole)
        budget = whole * needs.block_bytes
        full_bytes = needs.block_bytes - needs.window_bytes
        beside_a_context = (budget - wanted * full_bytes) // needs.window_bytes
        pages = min(whole, capacity.sequences * span + step)
        pages = min(pages, max(beside_a_context, whole // 2, span + step))
        blocks = (budget - pages * needs.window_bytes) // max(1, full_bytes)
        blocks = min(blocks, max(wanted, whole * _MOST_GAIN))
        if self.device == "cpu" and not self.options.kv_cache_memory:
            blocks = min(blocks, max(wanted, whole))
        return replace(capacity, blocks=blocks, window_pages=pages, window=needs.window)

    def _states(self, spare: int, most_sequences: int) -> tuple[int, int]:
        """Return how many sequences run at once, and how many snapshots of their state are kept."""
        size = self.needs.state_bytes
        if not size:
            return most_sequences, 0
        cells = int(spare * _STATE_SHARE) // size
        memory: int | None = self.options.prefix_cache_memory
        if memory is None:
            memory = max(self.needs.weight_bytes // 8, _LEAST_SNAPSHOTS * size)
        snapshots = min(cells // 3, memory // size, _MOST_SNAPSHOTS)
        return max(1, min(most_sequences, cells - snapshots)), snapshots

    def _idle_blocks(self) -> int | None:
        """The most unused blocks that the prefix cache keeps. None on a GPU, or with a set size."""
        memory: int | None = self.options.prefix_cache_memory
        if memory is None and self.device == "cpu" and not self.options.kv_cache_memory:
            memory = max(self.needs.weight_bytes, _LEAST_PREFIX_CACHE)
        return None if memory is None else memory // max(1, self.needs.block_bytes)

    def _blocks(self, spare: int, context_blocks: int, share: float) -> int:
        asked = self.options.kv_cache_memory
        block_bytes = self.needs.block_bytes or _BOOKKEEPING_BYTES
        if asked and asked > spare:
            raise LoadError(
                f"kv_cache_memory is {format_bytes(asked)}, but only "
                f"{format_bytes(spare)} is free beside the weights: lower it or leave it out"
            )
        if asked:
            return asked // block_bytes
        is_on_gpu = self.device != "cpu"
        most = int(spare * (share if is_on_gpu else 0.9)) // block_bytes
        if is_on_gpu and "replicas" in self.options.model_fields_set:  # the card is this model's
            return most
        if is_on_gpu and not self.options.max_context:
            context_blocks = min(context_blocks, blocks_for(_CONTEXT_BEFORE_OTHERS))
        usual = min(spare // 2 // block_bytes, _USUAL_TOKENS // BLOCK)
        return max(usual, min(context_blocks, most))
