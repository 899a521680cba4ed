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
    from causeway.runners.torch import devices
    from causeway.runners.transformers.loading import load_config, without_weights
    from causeway.runners.transformers.sizing import estimate_needs

    devices.check_device(device)
    free = devices.free_memory(device)
    empty = without_weights(checkpoint, load_config(checkpoint, options), options)
    needs = estimate_needs(empty, checkpoint, options, device, free)
    if options.quantize and needs.by_library and not importlib.util.find_spec("bitsandbytes"):
        raise LoadError(
            f"{name} is loaded by transformers, where quantize needs bitsandbytes: "
            "run `pip install bitsandbytes`, or leave quantize out"
        )
    return Plan(checkpoint, options, "torch", reason, device, needs, free)


def load(plan: Plan) -> Runner:
    from causeway.runners.transformers.runner import TransformersRunner

    return TransformersRunner(plan)
