"""Which runner serves a checkpoint, and why. `inspect` and loading both follow this."""

import logging
from collections.abc import Callable
from typing import Protocol, TypeVar

from causeway.base.errors import REMOTE_CODE_HINT, LoadError, UnsupportedError
from causeway.base.options import Options
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.runners import cpu, discovery, transformers
from causeway.runners.base import Runner
from causeway.runners.plan import Plan

logger = logging.getLogger("causeway")

T = TypeVar("T")


class Backend(Protocol):
    """A runner's package. It imports nothing slow until it is asked for a plan."""

    def plan(self, checkpoint: Checkpoint, options: Options, device: str, /) -> Plan:
        """Raises UnsupportedError with the reason why it cannot serve the checkpoint."""

    def load(self, plan: Plan, /) -> Runner:
        """May raise that too, if the weights turn out otherwise than the config says."""


NATIVE: dict[str, Backend] = {"cpu": cpu}  # by the kind of device


def plan_runner(checkpoint: Checkpoint, options: Options) -> Plan:
    return _follow(checkpoint, options, lambda _, plan: plan)


def load_runner(checkpoint: Checkpoint, options: Options) -> Runner:
    return _follow(checkpoint, options, lambda backend, plan: backend.load(plan))


def _follow(checkpoint: Checkpoint, options: Options, use: Callable[[Backend, Plan], T]) -> T:
    """Use the native runner's plan or, if that runner declines, the torch runner's."""
    name = checkpoint.folder.name
    device = options.device
    if options.quantize and options.dtype != "auto":
        raise LoadError("quantize and dtype both set the precision: leave one of them out")
    if device == "auto":
        device = "cpu" if options.runner == "native" else discovery.find_gpu() or "cpu"
    try:
        native = _native_backend(checkpoint, options, device)
        result = use(native, native.plan(checkpoint, options, device))
    except UnsupportedError as refusal:
        reason = str(refusal)
    else:
        if checkpoint.has_own_code:
            logger.warning("%s has code of its own, which is not run: %s", name, REMOTE_CODE_HINT)
        return result
    if options.runner == "native":
        raise LoadError(f"the native runner cannot serve {name}, as {reason}: use runner='auto'")
    return use(transformers, transformers.plan(checkpoint, options, device, reason))


def _native_backend(checkpoint: Checkpoint, options: Options, device: str) -> Backend:
    kind = device.partition(":")[0]
    if options.runner == "torch":
        raise UnsupportedError("the runner option asks for torch")
    if kind not in NATIVE:
        raise UnsupportedError(f"its device is {device}")
    if checkpoint.has_own_code and options.trust_remote_code:
        raise UnsupportedError("it has code of its own")
    return NATIVE[kind]
