"""`causeway inspect`: what serving a model would take, without loading its weights."""

from causeway.base.errors import LoadError
from causeway.base.machine import format_bytes
from causeway.base.options import read_options
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.cli import terminal
from causeway.cli.flags import Given, Model, engine_flags
from causeway.runners.base import BLOCK
from causeway.runners.choice import plan_runner


@engine_flags
def inspect(model: Model, *, options: Given) -> None:
    """Say which runner will serve a model and why, the memory it needs and its context."""
    checked = read_options(options)
    checkpoint = Checkpoint.open(model, checked)
    plan = plan_runner(checkpoint, checked)
    needs = plan.needs
    facts = {
        "model": checkpoint.folder.name,
        "base model": checkpoint.base.name if checkpoint.base is not checkpoint.folder else None,
        "architecture": checkpoint.config.get("model_type"),
        "runner": f"{plan.runner}, as {plan.reason}",
        "device": f"{plan.device}, with {format_bytes(plan.free)} free",
        "weights": format_bytes(needs.weight_bytes),
        "KV cache": f"{format_bytes(needs.block_bytes / BLOCK)} a token",
    }
    try:
        context, blocks = plan.cache()
        facts["context"] = f"{context} of {needs.context} tokens, in a cache of {blocks * BLOCK}"
    except LoadError as error:
        facts["context"] = f"none, as {error}"
    for name, fact in facts.items():
        if fact:
            print(terminal.harmless(f"{name:<13}{fact}"))
