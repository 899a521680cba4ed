"""The torch runner: transformers' own modelling code, on any device, behind our engine."""

import importlib.util

from causeway.base.errors import LoadError, install_hint
from causeway.base.options import Options
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.runners import discovery
from causeway.runners.base import Runner
from causeway.runners.plan import Plan


def plan(checkpoint: Checkpoint, options: Options, device: str, reason: str = "") -> Plan:
    """`reason` is why no native runner serves the checkpoint."""
    name = checkpoint.folder.name
    if not discovery.has_torch():
        raise LoadError(f"{name} needs the torch runner, as {reason}: {install_hint('torch')}")
    if options.quantize and not importlib.util.find_spec("bitsandbytes"):
        raise LoadError(
            f"{name} needs the torch runner, as {reason}, and there quantize needs bitsandbytes: "
            "run `pip install bitsandbytes`, or leave quantize out"
        )
    from causeway.runners.torch import devices
    from causeway.runners.transformers.loading import estimate_needs

    devices.check_device(device)
    needs = estimate_needs(checkpoint, options, device)
    return Plan(checkpoint, options, "torch", reason, device, needs, devices.free_memory(device))


def load(plan: Plan) -> Runner:
    from causeway.runners.transformers.runner import TransformersRunner

    return TransformersRunner(plan)
