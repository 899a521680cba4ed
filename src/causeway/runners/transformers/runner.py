"""Loading a transformers model onto its devices, and fitting the engine to what it can do."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from causeway.base import machine
from causeway.checkpoint.adapter import Adapter
from causeway.checkpoint.config import static_rope_length
from causeway.runners.base import Capacity, Chunk, Draft, SequenceParams
from causeway.runners.gpu.operations import REFERENCE
from causeway.runners.plan import Plan
from causeway.runners.torch.devices import choose_dtype, free_memory, reclaim, working_on
from causeway.runners.torch.sampler import DeviceStep
from causeway.runners.transformers import experts, openmp, packed
from causeway.runners.transformers.forward import Forward
from causeway.runners.transformers.loading import Loaded, explained, load_model
from causeway.runners.transformers.passes import Passes
from causeway.runners.transformers.selfcheck import Findings, SelfCheck

if TYPE_CHECKING:  # it needs PEFT
    from causeway.runners.transformers.adapters import Adapters

logger = logging.getLogger("causeway")


@dataclass
class _Handover:
    """A model for the next runner of its base. It is given once, as adapters change it in place."""

    loaded: Loaded | None
    adapters: "Adapters | None"

    def take(self) -> Loaded | None:
        if self.adapters:
            self.adapters.remove()
        loaded, self.loaded, self.adapters = self.loaded, None, None
        return loaded


class TransformersRunner:
    draft: Draft | None = None

    def __init__(self, plan: Plan) -> None:
        checkpoint, options = plan.checkpoint, plan.options
        plan.spare()  # refuses a model that cannot fit, before its weights are fetched
        threads = options.threads or machine.usable_cores()
        torch.set_num_threads(threads)
        is_intact = not (0 in checkpoint.adapters and checkpoint.adapters[0].changes_base)
        loaded = plan.reused and plan.reused.take()
        if not (loaded and is_intact and not checkpoint.edits.vocabulary):
            del loaded  # packed weights cannot be changed
            loaded = load_model(plan, threads)
        model, kernels = loaded.model, loaded.kernels
        self.model = model
        self.device = kernels.device
        self.dtype = choose_dtype(options.dtype, plan.device, checkpoint.config.get("torch_dtype"))
        if rows := checkpoint.edits.vocabulary:
            model.resize_token_embeddings(rows)
        adapters = None
        if checkpoint.adapters:
            from causeway.runners.transformers.adapters import Adapters

            adapters = Adapters(model, checkpoint.adapters)
        self._handover = _Handover(loaded, adapters)
        self.loaded_weights = plan.holding(self._handover) if is_intact else None

        with explained(checkpoint.folder.name):
            if loaded.is_ours:
                packed.pack(model, kernels, checkpoint.rounding(options.dtype == "float32"))
            forward = Forward(model, self.device)
            with working_on(self.device):
                findings = _self_check(plan, loaded, forward)
            formats = packed.settle(model)
        self.capacity = replace(_capacity(plan, model, findings), has_head=loaded.has_head)
        self._passes = Passes(forward, kernels, findings.way, self.capacity, adapters)
        batching = findings.way.batching
        parts = [
            f"torch runner, {_places(model, plan.device)}, {threads} thread{'s' * (threads > 1)}",
            formats and f"{' and '.join(sorted(formats))} weights",
            str(kernels.dtype).removeprefix("torch."),
            batching.title if batching else f"one sequence at a time (as {findings.obstacle})",
            kernels.run is not REFERENCE and "with Triton's kernels",
        ]
        self.description = ", ".join(map(str, filter(None, parts)))
        if plan.device != "mps" and options.runner == "auto":
            self.description += f" (not native, as {plan.reason})"
        openmp.dismiss_workers()

    def release(self) -> None:
        del self.model, self._passes, self._handover
        self.loaded_weights = None
        reclaim()

    def open(
        self, slot: int, params: SequenceParams, tokens: Sequence[int], blocks: Sequence[int]
    ) -> None:
        with working_on(self.device):
            self._passes.open(slot, params, tokens, blocks)

    def restore(self, slot: int, snapshot: int, length: int) -> None:
        with working_on(self.device):
            self._passes.layers.restore(slot, snapshot, length)

    def close(self, slot: int) -> None:
        self._passes.slots.pop(slot, None)

    def attach(self, blocks: Sequence[int], pages: Sequence[int]) -> None:
        """Its sliding layers keep the whole text, so its capacity has no `window_pages`."""

    def prepare_adapter(self, number: int, adapter: Adapter) -> Callable[[], None]:
        from causeway.runners.transformers.adapters import Adapters

        def put_in() -> None:
            adapters = self._passes.adapters or Adapters(self.model, {})
            self._passes.adapters = self._handover.adapters = adapters
            adapters.add(number, adapter)

        return put_in

    def remove_adapter(self, number: int) -> None:
        if self._passes.adapters:
            self._passes.adapters.discard(number)

    def launch(self, chunks: Sequence[Chunk]) -> DeviceStep:
        with working_on(self.device):
            return self._passes.launch(chunks)


def _self_check(plan: Plan, loaded: Loaded, forward: Forward) -> Findings:
    has_experts = loaded.is_ours and experts.has_interface(loaded.model)
    if has_experts:
        forward.use_experts("eager")
    check = SelfCheck(loaded.model, forward, loaded.kernels)
    if has_experts:
        check.try_experts()
    return check.find(needs_private_cache=bool(static_rope_length(plan.checkpoint.config)))


def _capacity(plan: Plan, model: Any, findings: Findings) -> Capacity:
    table = model.get_input_embeddings().weight
    is_batched, on_cpu = findings.obstacle is None, plan.device == "cpu"
    batching = findings.way.batching
    speculates = bool(batching and batching.implementation) and not findings.state_bytes
    capacity = Capacity(
        *(min(len(table), findings.vocabulary), 0, 0),
        step_tokens=512 if on_cpu else 2048,
        sequences=(64 if on_cpu else 256) if is_batched else 16,
        step_overhead_rows=(4 if on_cpu else 48) * (plan.options.speculate and speculates),
        short_length=static_rope_length(plan.checkpoint.config) if findings.takes_chunks else 0,
        pages_long=False,
        width=table.shape[-1],
        reuses_prefixes=is_batched,
        takes_images=bool(batching and batching.implementation),
        has_state=is_batched and findings.state_bytes > 0,
    )
    # The device that has room for the smallest share of its blocks sets the limit.
    total = sum(sizes := findings.block_bytes.values())
    shares = (total / size if size else 1 for size in sizes)
    spare = min(
        free_memory(d) * share for d, share in zip(findings.block_bytes, shares, strict=True)
    )
    needs = replace(plan.needs, block_bytes=total, state_bytes=findings.state_bytes)
    return replace(plan, needs=needs).divide(capacity, int(spare))


def _places(model: Any, device: str) -> str:
    placed = set((getattr(model, "hf_device_map", None) or {"": device}).values())
    names = sorted(f"cuda:{place}" if isinstance(place, int) else str(place) for place in placed)
    if device != "cpu" and {"cpu", "disk"} & placed:
        logger.warning("part of the model does not fit on the GPU, and will be slow")
    return " and ".join(names)
