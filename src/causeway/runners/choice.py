"""Which runner serves a checkpoint, and why."""

import logging
from collections.abc import Callable
from typing import TypeVar

from causeway.base.errors import REMOTE_CODE_HINT, LoadError, UnsupportedError, install_hint
from causeway.base.options import Options
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.runners import discovery
from causeway.runners.base import Runner
from causeway.runners.cpu.runner import NativeRunner

logger = logging.getLogger("causeway")

T = TypeVar("T")


def choose(
    checkpoint: Checkpoint,
    options: Options,
    native: Callable[[], T],
    torch: Callable[[str, str], T],
) -> T:
    """Call `native()`, unless it is ruled out or declines; then call `torch(device, reason)`."""
    name, device = checkpoint.folder.name, options.device
    if options.quantize and options.dtype != "auto":
        raise LoadError("quantize and dtype both set the precision: leave one of them out")
    if device == "auto":
        device = "cpu" if options.runner == "native" else discovery.find_gpu() or "cpu"
    runs_own_code = checkpoint.has_own_code and options.trust_remote_code
    if options.runner == "torch":
        reason = "the runner option asks for torch"
    elif device != "cpu":
        reason = f"its device is {device}"
    elif runs_own_code:
        reason = "it has code of its own"
    else:
        try:
            result = native()
        except UnsupportedError as refusal:
            reason = str(refusal)
        else:
            if checkpoint.has_own_code:
                logger.warning(
                    "%s has code of its own, which is not run: %s", name, REMOTE_CODE_HINT
                )
            return result
    if options.runner == "native":
        raise LoadError(f"the native runner cannot serve {name}, as {reason}: use runner='auto'")
    if options.quantize:
        raise LoadError(
            f"quantize is for the native runner, and {name} needs the torch one, as {reason}: "
            "leave it out, or use a checkpoint that was saved quantised"
        )
    if not discovery.has_torch():
        raise LoadError(f"{name} needs the torch runner, as {reason}: {install_hint('torch')}")
    return torch(device, reason)


def load_runner(checkpoint: Checkpoint, options: Options) -> Runner:
    def torch(device: str, reason: str) -> Runner:
        from causeway.runners.transformers.runner import TorchRunner

        runner = TorchRunner(checkpoint, options, device)
        if device == "cpu" and options.runner == "auto":
            runner.description += f" (not native, as {reason})"
        return runner

    return choose(checkpoint, options, lambda: NativeRunner(checkpoint, options), torch)
