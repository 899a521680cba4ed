"""Planning a checkpoint's memory on a CPU, and loading it into the kernels."""

from dataclasses import replace

from causeway.base import machine
from causeway.base.errors import UnsupportedError
from causeway.base.options import Options
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.checkpoint.config import context_length
from causeway.models.model import Model, program_of
from causeway.models.program import Program
from causeway.runners.base import Capacity
from causeway.runners.cpu.assembly import Assembler
from causeway.runners.cpu.kernels import load_kernels
from causeway.runners.cpu.packing import Packer, bytes_per_weight
from causeway.runners.cpu.runner import CpuRunner
from causeway.runners.plan import Needs, Plan

_STORED = {"bfloat16": "BF16", "float16": "F16"}
# Roughly how many rows take as long to multiply as the weights take to read.
_STEP_OVERHEAD_ROWS = {"avx512_bf16": 7, "portable": 1}
_USUAL_STEP_OVERHEAD_ROWS = 4


def plan(checkpoint: Checkpoint, options: Options, device: str = "cpu") -> Plan:
    program = program_of(checkpoint)
    shape = program.shape
    kernels = load_kernels()[1]
    if shape.head_size > kernels.MAX_HEAD_SIZE:
        raise UnsupportedError(f"its attention heads are {shape.head_size} wide")
    stored = _STORED.get(str(checkpoint.config.get("torch_dtype")), "F32")
    exact = options.dtype == "float32"
    needs = Needs(
        _weight_bytes(program, options, stored),
        kernels.Cache.block_bytes(shape.layers, shape.key_heads, shape.head_size, exact),
        context_length(checkpoint.config, shape.context),
    )
    reason = "it knows this architecture"
    return Plan(checkpoint, options, "native", reason, device, needs, machine.free_memory())


def _weight_bytes(program: Program, options: Options, stored: str) -> int:
    return program.weight_bytes(
        options.quantize, bytes_per_weight(load_kernels()[1], options, stored)
    )


def load(plan: Plan) -> CpuRunner:
    options = plan.options
    model = Model.open(plan.checkpoint)
    shape = model.program.shape
    exact = options.dtype == "float32"
    # The tensors themselves know their type better than the config does.
    weight_bytes = _weight_bytes(model.program, options, model.weights.main_dtype())
    context, blocks = replace(plan, needs=replace(plan.needs, weight_bytes=weight_bytes)).cache()

    threads = options.threads or machine.usable_cores()
    instruction_set, kernels = load_kernels()
    pool = kernels.Pool(threads)
    packer = Packer(kernels, pool, options)
    cache = kernels.Cache(shape.layers, blocks, shape.key_heads, shape.head_size, exact)
    assembled = Assembler(kernels, model, packer).assemble(pool, cache)

    overhead = _STEP_OVERHEAD_ROWS.get(instruction_set, _USUAL_STEP_OVERHEAD_ROWS)
    capacity = Capacity(
        shape.vocabulary, context, blocks, step_overhead_rows=overhead if options.speculate else 0
    )
    description = (
        f"native runner, {instruction_set}, {threads} thread{'s' * (threads > 1)}, "
        f"{' and '.join(sorted(packer.formats))} weights"
        + (", float32 arithmetic" if exact else "")
    )
    return CpuRunner(kernels, pool, assembled, capacity, description)
