"""Which runner serves a checkpoint, and why. `inspect` and loading both follow this."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Protocol, TypeVar

from causeway.base.errors import REMOTE_CODE_HINT, LoadError, UnsupportedError
from causeway.base.options import Options
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.runners import cpu, discovery, gpu, transformers
from causeway.runners.base import LoadedWeights, Runner
from causeway.runners.plan import Plan

T = TypeVar("T")


class Backend(Protocol):
    """A runner's package. It imports nothing slow until it is asked for a plan."""

    def plan(self, checkpoint: Checkpoint, options: Options, device: str, /) -> Plan:
        """Plan a load, or raise UnsupportedError with the reason why this runner cannot."""

    def load(self, plan: Plan, /) -> Runner:
        """Load the weights. Raise UnsupportedError if they are not what the config implied."""


NATIVE: dict[str, Backend] = {"cpu": cpu, "cuda": gpu}  # by the kind of device


def plan_runner(
    checkpoint: Checkpoint, options: Options, loaded_weights: Sequence[LoadedWeights] = ()
) -> Plan:
    return _follow(checkpoint, options, loaded_weights, lambda _, plan: plan)


def plan_for_gpu(checkpoint: Checkpoint, options: Options, memory: int) -> Plan:
    """Plan for an NVIDIA GPU with this much memory, which this machine need not have."""
    try:
        _native_backend(checkpoint, options, "cuda")
        return gpu.plan_for_card(checkpoint, options, "cuda", memory)
    except UnsupportedError as refusal:
        on_gpu = {"dtype": "float32" if options.dtype == "float32" else "bfloat16"}
        plan = transformers.plan(checkpoint, options.model_copy(update=on_gpu), "cpu", str(refusal))
        return replace(plan, device="cuda", free=memory)


def load_runner(
    checkpoint: Checkpoint, options: Options, loaded_weights: list[LoadedWeights] | None = None
) -> Runner:
    """Load a runner. It reuses any of `loaded_weights` that it can, and frees the others."""
    loaded_weights = [] if loaded_weights is None else loaded_weights

    def load(backend: Backend, plan: Plan) -> Runner:
        if plan.reused is None and (
            useless := [r for r in loaded_weights if _share_memory(r, plan)]
        ):
            plan = replace(plan, free=plan.free + sum(loaded.size for loaded in useless))
            del useless
            loaded_weights[:] = [r for r in loaded_weights if not _share_memory(r, plan)]
        return backend.load(plan)

    return _follow(checkpoint, options, loaded_weights, load)


def _share_memory(loaded: LoadedWeights, plan: Plan) -> bool:
    """Whether the weights lie on the plan's device. Plain "cuda" means every GPU."""
    return plan.device in (loaded.device, loaded.device.partition(":")[0])


def load_replicas(
    checkpoint: Checkpoint, options: Options, loaded_weights: list[LoadedWeights]
) -> list[Runner]:
    """Load a runner on each GPU that the model fits on, up to `replicas`, or else just one.

    Where there are several, each has a process of its own.
    """
    wanted = options.replicas
    placed = []
    if wanted != 1 and _device_of(options) == "cuda":
        names = (f"cuda:{index}" for index in range(discovery.count_gpus()))
        placed = [options.model_copy(update={"device": name}) for name in names]
        placed = [one for one in placed if plan_runner(checkpoint, one, loaded_weights).fits()]
    if wanted != "all":
        if wanted > max(1, len(placed)):
            raise LoadError(
                f"replicas is {wanted}, but the model fits on {len(placed)} GPUs here: lower it"
            )
        del placed[wanted:]
    if len(placed) < 2:
        return [load_runner(checkpoint, placed[0] if placed else options, loaded_weights)]
    from causeway.runners.process import ProcessRunner

    loaded_weights.clear()  # no other process can use them
    with ThreadPoolExecutor(len(placed)) as threads:
        return list(threads.map(lambda one: ProcessRunner(checkpoint, one), placed))


def _device_of(options: Options) -> str:
    if options.device != "auto":
        return options.device
    return "cpu" if options.runner == "native" else discovery.find_gpu() or "cpu"


def _follow(
    checkpoint: Checkpoint,
    options: Options,
    loaded_weights: Sequence[LoadedWeights],
    use: Callable[[Backend, Plan], T],
) -> T:
    """Use the native runner's plan or, if that runner declines, the torch runner's."""
    name = checkpoint.folder.name
    device = _device_of(options)
    if options.quantize and options.dtype != "auto":
        raise LoadError("quantize and dtype both set the precision: leave one of them out")
    if checkpoint.has_unfamiliar_code and "trust_remote_code" not in options.model_fields_set:
        raise LoadError(
            f"{name} needs code of its own to run: {REMOTE_CODE_HINT}. To run it as a plain "
            f"{checkpoint.config.get('model_type')} instead, set trust_remote_code=False"
        )
    wants_draft = options.draft_model not in ("auto", "none")
    if wants_draft and not options.speculate:
        raise LoadError("draft_model is for speculation, which is off: leave one of them out")
    try:
        native = _native_backend(checkpoint, options, device)
        plan = native.plan(checkpoint, options, device).taking_over(loaded_weights)
        if device == "cuda" and discovery.count_gpus() > 1 and not plan.fits():
            raise UnsupportedError("it does not fit on one GPU")
        if checkpoint.config.get("quantization_config") and not (options.quantize or plan.fits()):
            raise UnsupportedError("its weights fit only as they were quantised")
        return use(native, _with_draft(native, plan))
    except UnsupportedError as refusal:
        reason = str(refusal)
    if wants_draft:
        raise LoadError(
            f"draft_model is for the native runner, which cannot serve {name}, as {reason}: "
            "leave it out"
        )
    if options.runner == "native":
        raise LoadError(f"the native runner cannot serve {name}, as {reason}: use runner='auto'")
    plan = transformers.plan(checkpoint, options, device, reason).taking_over(loaded_weights)
    return use(transformers, plan)


def _with_draft(native: Backend, plan: Plan) -> Plan:
    """Add the draft to a plan: a smaller checkpoint in int8, or the model itself in int4."""
    draft = plan.checkpoint.draft
    if draft is None and plan.options.draft_model != "self":
        return plan
    options = Options(quantize="int8" if draft else "int4")
    try:
        drafts = native.plan(draft or plan.checkpoint, options, plan.device)
    except UnsupportedError as refusal:
        raise LoadError(f"draft_model must run natively, but {refusal}: choose another") from None
    if draft is None:  # it shares the model's cache
        drafts = replace(drafts, needs=replace(drafts.needs, block_bytes=0, state_bytes=0))
    return plan.with_draft(drafts)


def _native_backend(checkpoint: Checkpoint, options: Options, device: str) -> Backend:
    kind = device.partition(":")[0]
    if options.runner == "torch":
        raise UnsupportedError("the runner option asks for torch")
    if kind not in NATIVE:
        raise UnsupportedError(f"its device is {device}")
    if checkpoint.has_own_code and options.trust_remote_code:
        raise UnsupportedError("it has code of its own")
    return NATIVE[kind]
