"""The sets of kernels that a forward pass can run on."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from causeway.runners.gpu import reference
from causeway.runners.torch import attention as reference_attention
from causeway.runners.torch import recurrence as reference_recurrence
from causeway.runners.torch.devices import is_ampere_or_later


@dataclass(frozen=True)
class Operations:
    """The defaults are the reference implementations, whose docstrings say what each computes."""

    add_norm: Callable[..., Tensor] = reference.add_norm
    rope_and_store: Callable[..., Tensor] = reference.rope_and_store
    attention: Callable[..., Tensor] = reference_attention.attention
    activate: Callable[..., Tensor] = reference.activate
    elementwise: Callable[..., Tensor] = reference.elementwise
    convolve: Callable[..., Tensor] = reference_recurrence.convolve
    delta_rule: Callable[..., Tensor] = reference_recurrence.delta_rule
    quantized_linear: Callable[..., Tensor] = reference.quantized_linear
    route: Callable[..., tuple[Tensor, Tensor]] = reference.route
    list_pairs: Callable[..., Tensor] = reference.list_pairs
    grouped_linear: Callable[..., Tensor] = reference.grouped_linear
    combine: Callable[..., Tensor] = reference.combine
    draw_from_nucleus: Callable[..., Tensor] | None = None  # the sampler's own way, if None
    # From a key head's query heads and their size, the tokens in an attention tile. None: groups.
    tile_tokens: Callable[[int, int], int | None] = lambda per_key, size: None


REFERENCE = Operations()


def has_fast_dot(device: torch.device) -> bool:
    """Before Ampere, as on a T4, Triton's `dot` uses no tensor cores and spills its registers."""
    return device.type != "cuda" or is_ampere_or_later(device)


def triton_operations(fast_dot: bool) -> Operations:
    from causeway.runners.gpu.kernels import (
        activation,
        attention,
        experts,
        norm,
        quantized,
        recurrence,
        rope,
        sampling,
    )

    operations = Operations(
        add_norm=norm.add_norm,
        rope_and_store=rope.rope_and_store,
        activate=activation.activate,
        elementwise=activation.elementwise,
        convolve=recurrence.convolve,
        delta_rule=recurrence.delta_rule,
        quantized_linear=quantized.quantized_linear_without_dot,
        route=experts.route,
        list_pairs=experts.list_pairs,
        grouped_linear=partial(
            reference.grouped_linear, quantized_linear=quantized.quantized_linear_without_dot
        ),
        combine=experts.combine,
        draw_from_nucleus=sampling.draw_from_nucleus,
    )
    if not fast_dot:
        return operations
    return replace(
        operations,
        attention=attention.attention,
        quantized_linear=quantized.quantized_linear,
        grouped_linear=experts.grouped_linear,
        tile_tokens=attention.tile_tokens,
    )
