"""`causeway inspect`: what serving a model would take, without loading its weights."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ByteSize

from causeway.base import jsonio
from causeway.base.errors import CausewayError, LoadError
from causeway.base.machine import format_bytes
from causeway.base.options import read_options
from causeway.base.validation import Value, option, validate
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.cli import terminal
from causeway.cli.flags import Given, Model, engine_flags, flags
from causeway.cli.inspect_prompt import prompt_facts
from causeway.runners.base import BLOCK
from causeway.runners.choice import plan_for_gpu, plan_runner
from causeway.runners.plan import Needs, Plan


class _Card(Value):
    gpu_memory: ByteSize | None = option(
        None, "Judge by a GPU with this much memory, such as 16GB, in place of this machine.", gt=0
    )


@engine_flags
@flags("card", _Card, "Planning")
def inspect(
    model: Model,
    text: Annotated[str | None, typer.Argument(metavar="[TEXT]", help="For --prompt.")] = None,
    prompt: Annotated[
        bool,
        typer.Option("--prompt", help="Show the prompt for a user's TEXT, with its token ids."),
    ] = False,
    payload: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Show the prompt for a JSON payload.")
    ] = None,
    *,
    card: Given,
    options: Given,
) -> None:
    """Say which runner will serve a model and why, the memory it needs and its context."""
    checked = read_options(options)
    memory = validate(_Card, card, "flag").gpu_memory
    checkpoint = Checkpoint.open(model, checked)
    if text is not None and (payload or not prompt):
        raise CausewayError(
            "a text after the model goes with --prompt alone: add that, or leave it out"
        )
    if prompt or payload:
        body = jsonio.loads(payload.read_bytes(), str(payload)) if payload else text or "Hello"
        return _show(prompt_facts(checkpoint, checked, body))
    plan = plan_for_gpu(checkpoint, checked, memory) if memory else plan_runner(checkpoint, checked)
    facts = {
        "model": checkpoint.folder.name,
        "base model": checkpoint.base.name if checkpoint.base is not checkpoint.folder else None,
        "architecture": checkpoint.config.get("model_type"),
        "runner": f"{plan.runner}, as {plan.reason}",
        "device": f"{plan.device}, with {format_bytes(plan.free)} free",
        "draft": plan.draft and plan.draft_name,
        "weights": format_bytes(plan.needs.weight_bytes),
        "KV cache": _cache(plan.needs),
        "context": _context(plan),
    }
    if memory and plan.runner == "native" and not checked.quantize:
        for quantize in ("int8", "int4"):
            smaller = checked.model_copy(update={"quantize": quantize, "dtype": "auto"})
            facts[f"with {quantize}"] = _context(plan_for_gpu(checkpoint, smaller, memory))
    _show(facts.items())


def _show(facts: Iterable[tuple[str, object]]) -> None:
    for name, fact in facts:
        if fact:
            print(terminal.harmless(f"{name:<13}{fact}"))


def _cache(needs: Needs) -> str:
    whole = f"{format_bytes(needs.block_bytes / BLOCK)} a token"
    beyond = format_bytes((needs.block_bytes - needs.window_bytes) / BLOCK)
    return f"{whole}, and {beyond} beyond the last {needs.window}" if needs.window else whole


def _context(plan: Plan) -> str:
    try:
        capacity = plan.divide()
    except LoadError as error:
        return f"none, as {error}"
    cached = capacity.blocks * BLOCK
    return f"{capacity.context} of {plan.needs.context} tokens, in a cache of {cached}"
