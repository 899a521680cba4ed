"""The native runner on an NVIDIA GPU: Triton kernels and CUDA graphs run a model's `Program`."""

from causeway.base.errors import UnsupportedError
from causeway.base.options import Options
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.checkpoint.config import context_length
from causeway.models.model import program_of
from causeway.models.program import WeightSizes
from causeway.runners import discovery
from causeway.runners.base import BLOCK, Runner
from causeway.runners.plan import Needs, Plan

_MAX_HEAD_SIZE = 512


def plan_for_card(checkpoint: Checkpoint, options: Options, device: str, free: int) -> Plan:
    """For a GPU with that much free memory, which need not be here."""
    program = program_of(checkpoint)
    if (head_size := max((op.head_size for op in program.attention), default=0)) > _MAX_HEAD_SIZE:
        raise UnsupportedError(f"its attention heads are {head_size} wide")
    size = 4 if options.dtype == "float32" else 2
    needs = Needs(
        program.weight_bytes(
            WeightSizes.of(size, options.quantize, checkpoint.four_bit * (size == 2))
        ),
        BLOCK * program.token_bytes(size),
        context_length(checkpoint.config, program.context),
        program.state_bytes,
        program.window,
        BLOCK * program.token_bytes(size, sliding=True),
    )
    return Plan(checkpoint, options, "native", "it knows this architecture", device, needs, free)


def plan(checkpoint: Checkpoint, options: Options, device: str) -> Plan:
    """Plain "cuda" is the first GPU."""
    if not discovery.has_torch():
        raise UnsupportedError(f"its device is {device}")
    import torch

    from causeway.runners.torch import devices

    devices.check_device(device)
    if torch.version.hip:
        raise UnsupportedError("its GPU is not NVIDIA's")
    chosen = "cuda:0" if device == "cuda" else device
    return plan_for_card(checkpoint, options, chosen, devices.free_memory(chosen))


def load(plan: Plan) -> Runner:
    from causeway.runners.gpu import loading

    return loading.load(plan)
