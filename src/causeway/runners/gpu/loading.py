"""Loading a network onto a GPU, and sizing its KV cache from a measured worst step."""

import gc
import importlib.util
from dataclasses import dataclass, replace

import torch

from causeway.base.errors import LoadError, UnsupportedError
from causeway.base.sampling import Sampling
from causeway.models.model import Model
from causeway.runners.base import BLOCK, Capacity, Chunk, Draft, Query, SequenceParams, blocks_for
from causeway.runners.gpu.backends import KernelBackend, Trial, best_backend
from causeway.runners.gpu.forward import Network
from causeway.runners.gpu.operations import REFERENCE, Operations, has_fast_dot, triton_operations
from causeway.runners.gpu.quantization import Quantized
from causeway.runners.gpu.runner import GpuRunner
from causeway.runners.gpu.tensors import Loader, Matrices
from causeway.runners.plan import Plan, capacity_for
from causeway.runners.torch.devices import choose_dtype, free_memory, working_on

STEP_TOKENS = 2048
SEQUENCES = 256
_STEP_OVERHEAD_ROWS = {None: 48, "int8": 12, "int4": 8}
_EMBEDDING = SequenceParams(1, 0, keep_hidden=True)
_MOST_STATE_DRAFTS = 16  # each one that is accepted is fed again
_SPECULATING_SEQUENCES = 8  # with more, it pays better to overlap the host's work
_MEASURED_SHARE = 0.92  # of the memory that the worst step leaves; the rest is for fragmentation


def fastest_backend(device: torch.device) -> KernelBackend:
    if not importlib.util.find_spec("triton"):
        return KernelBackend.TORCH
    return (
        KernelBackend.GRAPHS
        if device.type == "cuda" and has_fast_dot(device)
        else KernelBackend.TRITON
    )


@dataclass(frozen=True)
class _Loaded:
    """A network, and the kernels that passed their self-check for it."""

    network: Network
    backend: KernelBackend
    matrices: Matrices

    @classmethod
    def of(cls, plan: Plan, dtype: torch.dtype) -> "_Loaded":
        model = Model.open(plan.checkpoint, exact=dtype == torch.float32)
        device = torch.device(plan.device)
        quantize = plan.options.quantize
        tried = "int4" if plan.checkpoint.four_bit else quantize
        backend = best_backend(
            Trial(model.program, plan.device, _name(dtype), tried, fastest_backend(device))
        )
        if backend is None:
            raise UnsupportedError("the native runner fails its self-check on this GPU")
        loader = Loader(model, device, dtype, quantize, plan.reused)
        network = Network(model, loader)
        return cls(network, backend, loader.matrices)

    @property
    def operations(self) -> Operations:
        if self.backend is KernelBackend.TORCH:
            return REFERENCE
        return triton_operations(has_fast_dot(self.network.device))

    def runner(self, capacity: Capacity, drafts_for: GpuRunner | None = None) -> GpuRunner:
        """Allocate a cache, or else share that of the runner that it `drafts_for`."""
        capacity = capacity_for(self.network.program, capacity)
        if drafts_for:
            self.network.share_cache(drafts_for.network)
        else:
            cells = capacity.sequences + 1 + capacity.snapshots
            self.network.resize_cache(capacity.blocks + 1, cells, capacity.window_pages)
        use_graphs = self.backend is KernelBackend.GRAPHS
        return GpuRunner(self.network, self.operations, capacity, use_graphs, drafts_for)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def load(plan: Plan) -> GpuRunner:
    plan.spare()  # refuses a model that cannot fit, before its weights are fetched
    try:
        with working_on(torch.device(plan.device)):
            return _load(plan)
    except torch.OutOfMemoryError:
        raise LoadError(
            f"{plan.checkpoint.folder.name} does not fit on {plan.device}: "
            "set quantize to int8 or int4, lower max_context, or use a larger GPU"
        ) from None


def _load(plan: Plan) -> GpuRunner:
    options = plan.options
    dtype = choose_dtype(options.dtype, plan.device, plan.checkpoint.config.get("torch_dtype"))
    model = _Loaded.of(plan, dtype)
    draft = _Loaded.of(plan.draft, dtype) if plan.draft else None
    capacity = Capacity(
        model.network.program.vocabulary,
        context=min(options.max_context or plan.needs.context, plan.needs.context),
        blocks=1,
        step_tokens=STEP_TOKENS,
        sequences=SEQUENCES,
        step_overhead_rows=_STEP_OVERHEAD_ROWS[options.quantize] if options.speculate else 0,
        speculating_sequences=_SPECULATING_SEQUENCES,
        overlaps=True,
    )
    if plan.needs.state_bytes:
        capacity = replace(
            capacity, most_drafts=_MOST_STATE_DRAFTS, sequences=plan.divide(capacity).sequences
        )
    full_bytes = plan.needs.block_bytes - plan.needs.window_bytes
    spare = _spare_after_worst_step(model, capacity, full_bytes or 1)
    capacity = plan.divide(
        capacity, spare + capacity.sequences * model.network.program.state_bytes, _MEASURED_SHARE
    )
    runner = model.runner(capacity)
    runner.loaded_weights = plan.holding(model.matrices)
    kinds = {one.kind.lower() for one in model.matrices.values() if isinstance(one, Quantized)}
    weights = f"{' and '.join(sorted(kinds))} weights, " if kinds else ""
    runner.description = (
        f"native runner, {plan.device}, {model.backend.title}, {weights}{_name(dtype)}"
    )

    if draft and plan.draft:
        shares_cache = plan.draft.checkpoint is plan.checkpoint
        context = min(capacity.context, plan.draft.needs.context)
        own = replace(capacity, context=context, snapshots=0, window_pages=0)
        drafts = draft.runner(own, runner if shares_cache else None)
        runner.draft = Draft(lambda: drafts, plan.draft_cost, shares_cache)
        runner.description += f", drafting with {plan.draft_name}"
    return runner


def _spare_after_worst_step(model: _Loaded, capacity: Capacity, block_bytes: int) -> int:
    """The free memory while the graphs and the working memory of the largest step are held.

    The step's results mean nothing, so all its tokens share one block of the cache.
    """
    network = model.network
    # No sequence can be longer than a cache that took all the memory.
    context = min(capacity.context, (free_memory(network.device) // block_bytes + 1) * BLOCK)
    runner = model.runner(capacity)
    # Only attention in PyTorch takes more memory at the end of a long text than at its start.
    end = (
        context
        if model.operations.attention is REFERENCE.attention
        else min(context, capacity.step_tokens)
    )
    count = min(end, capacity.step_tokens)
    costly = Sampling(top_k=0, top_p=0.9, typical_p=0.9, frequency_penalty=1)
    chunks = []
    for slot in range(min(capacity.sequences, capacity.step_tokens // count)):
        params = (
            SequenceParams(1, context, costly, alternatives=1)
            if network.program.head
            else _EMBEDDING
        )
        runner.open(slot, params, [0] * (end - count), [0] * blocks_for(end))
        blocks = (0,) * (blocks_for(end) - (end - count) // BLOCK)
        queries = (Query(),) * min(count, capacity.sequences)
        chunks.append(Chunk(slot, end - count, (0,) * count, blocks, queries))
    runner.launch(chunks).collect()
    spare = free_memory(network.device, emptied=False)
    del runner
    gc.collect()  # the graphs and their runner refer to each other
    return min(spare, free_memory(network.device))
