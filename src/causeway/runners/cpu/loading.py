"""Planning a checkpoint's memory on a CPU, and loading it into the kernels."""

import threading
from dataclasses import replace
from typing import Any

from causeway.base import machine
from causeway.base.errors import UnsupportedError
from causeway.base.options import Options
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.checkpoint.config import context_length
from causeway.models.model import Model, program_of
from causeway.models.program import Program
from causeway.runners.base import BLOCK, Capacity, Draft
from causeway.runners.cpu.assembly import Assembler
from causeway.runners.cpu.background import InBackground
from causeway.runners.cpu.kernels import load_kernels
from causeway.runners.cpu.packing import PANEL, Packer, bytes_per_weight
from causeway.runners.cpu.runner import CpuRunner
from causeway.runners.plan import Needs, Plan, capacity_for

_STORED = {"bfloat16": "BF16", "float16": "F16"}
# Roughly how many rows take as long to multiply as the weights take to read.
_STEP_OVERHEAD_ROWS = {"avx512_bf16": 7, "portable": 1}
_USUAL_STEP_OVERHEAD_ROWS = 4
_SELF_DRAFT_WEIGHTS = 10**9  # in a smaller model, 4 bits lose too much to guess well


def plan(checkpoint: Checkpoint, options: Options, device: str = "cpu") -> Plan:
    program = program_of(checkpoint)
    if (size := max((op.head_size for op in program.attention), default=0)) > load_kernels()[
        1
    ].MAX_HEAD_SIZE:
        raise UnsupportedError(f"its attention heads are {size} wide")
    stored = _STORED.get(str(checkpoint.config.get("torch_dtype")), "F32")
    needs = Needs(
        _weight_bytes(program, options, stored),
        BLOCK * program.token_bytes(4 if options.dtype == "float32" else 2, PANEL),
        context_length(checkpoint.config, program.context),
    )
    reason = "it knows this architecture"
    return Plan(checkpoint, options, "native", reason, device, needs, machine.free_memory())


def _weight_bytes(program: Program, options: Options, stored: str) -> int:
    return program.weight_bytes(
        options.quantize, bytes_per_weight(load_kernels()[1], options, stored)
    )


def load(plan: Plan) -> CpuRunner:
    options = plan.options
    exact = options.dtype == "float32"
    model = Model.open(plan.checkpoint, exact)
    # The tensors themselves know their type better than the config does.
    own_bytes = _weight_bytes(model.program, options, model.weights.main_dtype())
    weight_bytes = own_bytes + (plan.draft.needs.weight_bytes if plan.draft else 0)
    plan = replace(plan, needs=replace(plan.needs, weight_bytes=weight_bytes))
    context, blocks = plan.cache()

    threads = options.threads or machine.usable_cores()
    instruction_set, kernels = load_kernels()
    overhead = _STEP_OVERHEAD_ROWS.get(instruction_set, _USUAL_STEP_OVERHEAD_ROWS)
    capacity = Capacity(0, context, blocks, step_overhead_rows=overhead * options.speculate)
    pool = kernels.Pool(threads)
    caches = _caches(model, blocks, exact)
    packer = Packer(kernels, pool, options, earlier=plan.reused)
    runner = _runner(model, packer, pool, caches, exact, capacity)
    runner.loaded_weights = plan.holding(packer.packed)
    runner.description = (
        f"native runner, {instruction_set}, {threads} thread{'s' * (threads > 1)}, "
        f"{' and '.join(sorted(packer.formats))} weights" + ", float32 arithmetic" * exact
    )

    if plan.draft:
        shares_cache = plan.draft.checkpoint is plan.checkpoint
        if not shares_cache:
            model = Model.open(plan.draft.checkpoint)
            exact = False
            caches = _caches(model, blocks, exact)
            capacity = replace(capacity, context=min(context, plan.draft.needs.context))
        draft = _runner(
            model, Packer(kernels, pool, plan.draft.options), pool, caches, exact, capacity
        )
        runner.draft = Draft(lambda: draft, plan.draft_cost, shares_cache)
        runner.description += f", drafting with {plan.draft_name}"
    elif _should_draft_for_itself(plan, model.program, blocks):

        def build(stopping: threading.Event) -> CpuRunner:
            # A pool of its own, as the engine's is in use. One thread leaves the engine's alone.
            packer = Packer(kernels, kernels.Pool(1), Options(quantize="int4"), stopping)
            return _runner(model, packer, pool, caches, exact, capacity)

        cost = model.program.weight_bytes("int4", 0) / own_bytes
        runner.draft = Draft(InBackground(build).result, cost, shares_cache=True)
        runner.description += ", drafting with its own weights in int4 once they are ready"
    return runner


def _caches(model: Model, blocks: int, exact: bool) -> list[Any]:
    make = load_kernels()[1].Cache
    return [make(blocks, op.key_heads, op.head_size, exact) for op in model.program.attention]


def _runner(
    model: Model, packer: Packer, pool: object, caches: list[Any], exact: bool, capacity: Capacity
) -> CpuRunner:
    assembled = Assembler(packer.kernels, model, packer, caches).assemble(pool, exact)
    return CpuRunner(packer.kernels, pool, assembled, capacity_for(model.program, capacity))


def _should_draft_for_itself(plan: Plan, program: Program, blocks: int) -> bool:
    """By default, where that pays and where the copy fits beside a cache that is full."""
    options = plan.options
    if options.draft_model != "auto" or not options.speculate or options.quantize:
        return False
    if program.has_experts:  # each guess would read other experts' weights
        return False
    left = plan.spare() - blocks * plan.needs.block_bytes
    return program.count_weights() >= _SELF_DRAFT_WEIGHTS and program.weight_bytes("int4", 0) < left
