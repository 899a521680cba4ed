"""`causeway inspect`: what serving a model would take, without loading its weights."""

from causeway.base import machine
from causeway.base.errors import LoadError
from causeway.base.machine import format_bytes
from causeway.base.options import read_options
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.cli import terminal
from causeway.cli.flags import Given, Model, engine_flags
from causeway.runners import choice
from causeway.runners.base import BLOCK
from causeway.runners.budget import GPU_SHARE, Needs, plan_cache, require_room
from causeway.runners.cpu import runner as native_runner


@engine_flags
def inspect(model: Model, *, options: Given) -> None:
    """Say which runner will serve a model and why, the memory it needs and its context."""
    checked = read_options(options)
    checkpoint = Checkpoint.open(model, checked)

    def native() -> tuple[str, str, Needs, int]:
        needs = native_runner.survey(checkpoint, checked)
        return "native, as it knows this architecture", "cpu", needs, machine.free_memory()

    def torch(device: str, reason: str) -> tuple[str, str, Needs, int]:
        from causeway.runners.torch import devices, loading

        devices.check_device(device)
        needs = loading.survey(checkpoint, checked, device)
        return f"torch, as {reason}", device, needs, devices.free_memory(device)

    runner, device, needs, free = choice.choose(checkpoint, checked, native, torch)
    facts = {
        "model": checkpoint.folder.name,
        "base model": checkpoint.base.name if checkpoint.base is not checkpoint.folder else None,
        "architecture": checkpoint.config.get("model_type"),
        "runner": runner,
        "device": f"{device}, with {format_bytes(free)} free",
        "weights": format_bytes(needs.weight_bytes),
        "KV cache": f"{format_bytes(needs.block_bytes / BLOCK)} a token",
    }
    try:
        share = None if device == "cpu" else GPU_SHARE
        context, blocks = plan_cache(checked, needs, require_room(needs.weight_bytes, free), share)
        facts["context"] = f"{context} of {needs.context} tokens, in a cache of {blocks * BLOCK}"
    except LoadError as error:
        facts["context"] = f"none, as {error}"
    for name, fact in facts.items():
        if fact:
            print(terminal.harmless(f"{name:<13}{fact}"))
