"""Planning a checkpoint's memory on a CPU, and loading it into the kernels."""

import threading
from dataclasses import replace

from causeway.base import machine
from causeway.base.errors import UnsupportedError
from causeway.base.options import Options
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.checkpoint.config import context_length
from causeway.models.model import Model, program_of
from causeway.models.program import Embed, Program, WeightSizes
from causeway.runners.base import BLOCK, Capacity, Draft
from causeway.runners.cpu.assembly import Assembler, Memories
from causeway.runners.cpu.background import InBackground
from causeway.runners.cpu.kernels import load_kernels
from causeway.runners.cpu.packing import PANEL, Packer, bytes_per_weight
from causeway.runners.cpu.runner import CpuRunner, LikelyTokens
from causeway.runners.plan import Needs, Plan, capacity_for

_STORED = {"bfloat16": "BF16", "float16": "F16"}
# Roughly how many rows take as long to multiply as the weights take to read.
_STEP_OVERHEAD_ROWS = {"avx512_bf16": 7, "portable": 1}
_USUAL_STEP_OVERHEAD_ROWS = 4
_INT4 = WeightSizes.of(0, "int4", in_file=True)
_SHARED_STEP_TOKENS = 160  # enough rows for full speed, and few enough for short waits
_SELF_DRAFT_WEIGHTS = 10**9  # in a smaller model, 4 bits lose too much to guess well


def plan(checkpoint: Checkpoint, options: Options, device: str = "cpu") -> Plan:
    program = program_of(checkpoint)
    size = max((op.head_size for op in program.attention), default=0)
    if size > load_kernels()[1].MAX_HEAD_SIZE:
        raise UnsupportedError(f"its attention heads are {size} wide")
    cached = 4 if options.dtype == "float32" else 2
    needs = Needs(
        program.weight_bytes(weight_sizes(checkpoint, options)),
        BLOCK * program.token_bytes(cached, PANEL),
        context_length(checkpoint.config, program.context),
        program.state_bytes,
        program.window,
        BLOCK * program.token_bytes(cached, PANEL, sliding=True),
    )
    reason = "it knows this architecture"
    return Plan(checkpoint, options, "native", reason, device, needs, machine.free_memory())


def weight_sizes(checkpoint: Checkpoint, options: Options, stored: str = "") -> WeightSizes:
    stored = stored or _STORED.get(str(checkpoint.config.get("torch_dtype")), "F32")
    size = bytes_per_weight(load_kernels()[1], options, stored)
    four_bit = "" if options.dtype == "float32" else checkpoint.four_bit
    return WeightSizes.of(size, options.quantize, four_bit, in_file=True)


def load(plan: Plan) -> CpuRunner:
    options = plan.options
    exact = options.dtype == "float32"
    model = Model.open(plan.checkpoint, exact)
    # The tensors themselves know their type better than the config does.
    sizes = weight_sizes(plan.checkpoint, options, model.weights.main_dtype())
    own_bytes = model.program.weight_bytes(sizes)
    weight_bytes = own_bytes + (plan.draft.needs.weight_bytes if plan.draft else 0)
    plan = replace(plan, needs=replace(plan.needs, weight_bytes=weight_bytes))

    threads = options.threads or machine.usable_cores()
    instruction_set, kernels = load_kernels()
    overhead = _STEP_OVERHEAD_ROWS.get(instruction_set, _USUAL_STEP_OVERHEAD_ROWS)
    overhead *= options.speculate
    capacity = plan.divide(
        Capacity(0, 0, 0, shared_step_tokens=_SHARED_STEP_TOKENS, step_overhead_rows=overhead)
    )
    if plan.needs.state_bytes:
        capacity = replace(capacity, most_drafts=kernels.MOST_DRAFTS)
    pool = kernels.Pool(threads)
    memories = Memories.of(kernels, model, capacity, exact)
    packer = Packer(kernels, pool, options, earlier=plan.reused)
    runner = _runner(model, packer, pool, memories, exact, capacity)
    for number, lora in model.loras.items():
        memories.low_ranks.prepare(number, lora)()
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
            context = min(capacity.context, plan.draft.needs.context)
            capacity = replace(capacity, context=context, snapshots=0, window_pages=0)
            memories = Memories.of(kernels, model, capacity, exact)
        packer = Packer(kernels, pool, plan.draft.options, is_draft=shares_cache)
        draft = _runner(model, packer, pool, memories, exact, capacity)
        draft.likely = LikelyTokens(draft.capacity.vocabulary)
        for number, lora in {} if shares_cache else model.loras.items():
            memories.low_ranks.prepare(number, lora)()
        runner.draft = Draft(lambda: draft, plan.draft_cost, shares_cache)
        runner.description += f", drafting with {plan.draft_name}"
    elif _should_draft_for_itself(plan, model.program, capacity):

        def build(stopping: threading.Event) -> CpuRunner:
            # A pool of its own, as the engine's is in use. One thread leaves the engine's alone.
            packer = Packer(
                kernels, kernels.Pool(1), Options(quantize="int4"), stopping, is_draft=True
            )
            draft = _runner(model, packer, pool, memories, exact, capacity)
            draft.likely = LikelyTokens(draft.capacity.vocabulary)
            return draft

        cost = model.program.weight_bytes(_INT4) / own_bytes
        runner.draft = Draft(InBackground(build).result, cost, shares_cache=True)
        runner.description += ", drafting with its own weights in int4 once they are ready"
    return runner


def _runner(
    model: Model, packer: Packer, pool: object, memories: Memories, exact: bool, capacity: Capacity
) -> CpuRunner:
    program = model.program
    assembled = Assembler(model, packer, memories).assemble(pool, exact)
    embeds = (op for op in program.operations if isinstance(op, Embed) and op.in_file)
    tables = [model.weights.of_table(op).held_open() for op in embeds]
    capacity = capacity_for(program, capacity)
    return CpuRunner(packer.kernels, pool, assembled, memories, tables, capacity)


def _should_draft_for_itself(plan: Plan, program: Program, capacity: Capacity) -> bool:
    """By default, where that pays and where the copy fits beside a cache that is full."""
    options = plan.options
    if options.draft_model != "auto" or not options.speculate or options.quantize:
        return False
    if program.has_experts or plan.checkpoint.four_bit:  # a guess would cost too much
        return False
    left = plan.spare() - plan.needs.cache_bytes(capacity.blocks, capacity.window_pages)
    weights = program.weight_bytes(WeightSizes(1, 1, 1, in_file=True))
    return weights >= _SELF_DRAFT_WEIGHTS and program.weight_bytes(_INT4) < left
