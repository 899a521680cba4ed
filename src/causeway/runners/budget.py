"""How memory is divided between weights and the KV cache, and what context that allows."""

import logging
from dataclasses import dataclass

from causeway.base.errors import LoadError
from causeway.base.machine import format_bytes
from causeway.base.options import Options
from causeway.runners.base import BLOCK

logger = logging.getLogger("causeway")

_WORKING_MEMORY = 256 * 2**20  # activations, logits and the interpreter
_USUAL_TOKENS = 2**17  # a cache larger than this, or than one context, must be asked for
GPU_SHARE = 0.75  # of the memory beside the weights; the rest is for activations and logits


@dataclass(frozen=True)
class Needs:
    weight_bytes: int
    block_bytes: int
    context: int  # the model's own


def require_room(weight_bytes: int, free: int) -> int:
    """The memory that is left once the weights are loaded."""
    spare = free - weight_bytes - _WORKING_MEMORY
    if spare <= 0:
        raise LoadError(
            f"the model needs {format_bytes(weight_bytes + _WORKING_MEMORY)} of memory and "
            f"{format_bytes(free)} is free: use a machine with more, or a smaller model"
        )
    return spare


def plan_cache(
    options: Options, needs: Needs, spare: int, share: float | None = None
) -> tuple[int, int]:
    """The context and the number of blocks. A full context always fits, so nothing is stuck.

    The cache takes its `share` of the `spare` memory or, with none given, no more than is usual.
    """
    model_context, block_bytes = needs.context, needs.block_bytes
    if options.max_context and options.max_context > model_context:
        raise LoadError(
            f"max_context is {options.max_context}, but the model has only {model_context} "
            "positions: lower it or leave it out"
        )
    context = options.max_context or model_context
    context_blocks = -(-context // BLOCK)
    if options.kv_cache_memory:
        if options.kv_cache_memory > spare:
            raise LoadError(
                f"kv_cache_memory is {format_bytes(options.kv_cache_memory)}, but only "
                f"{format_bytes(spare)} is free beside the weights: lower it or leave it out"
            )
        blocks = options.kv_cache_memory // block_bytes
    else:
        usual = min(spare // 2 // block_bytes, _USUAL_TOKENS // BLOCK)
        most = int(spare * (share or 0.9)) // block_bytes
        blocks = most if share else max(usual, min(context_blocks, most))
    if blocks >= context_blocks:
        return context, blocks
    needed = format_bytes(context_blocks * block_bytes)
    shortfall = (
        f"a context of {context} tokens needs {needed} of KV cache, and there is "
        f"{format_bytes(blocks * block_bytes)}"
    )
    if options.max_context or not blocks:
        raise LoadError(f"{shortfall}: lower max_context, or raise kv_cache_memory")
    logger.warning("%s, so the context is %d", shortfall, blocks * BLOCK)
    return blocks * BLOCK, blocks
