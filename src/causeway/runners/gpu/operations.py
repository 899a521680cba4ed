"""The sets of kernels that a forward pass can run on."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from causeway.runners.gpu import reference
from causeway.runners.torch import attention as reference_attention
from causeway.runners.torch.devices import is_ampere_or_later


@dataclass(frozen=True)
class Operations:
    add_norm: Callable[..., Tensor]
    rope_and_store: Callable[..., Tensor]
    attention: Callable[..., Tensor]
    activate: Callable[..., Tensor]
    quantized_linear: Callable[..., Tensor]
    # From the query heads of a key head, the tokens in an attention tile. None: it takes groups.
    tile_tokens: Callable[[int], int | None] = lambda per_key: None


REFERENCE = Operations(
    reference.add_norm,
    reference.rope_and_store,
    reference_attention.attention,
    reference.activate,
    reference.quantized_linear,
)


def has_fast_dot(device: torch.device) -> bool:
    """Before Ampere, as on a T4, Triton's `dot` uses no tensor cores and spills its registers."""
    return device.type != "cuda" or is_ampere_or_later(device)


def triton_operations(fast_dot: bool) -> Operations:
    from causeway.runners.gpu.kernels import activation, attention, norm, quantized, rope

    operations = Operations(
        norm.add_norm,
        rope.rope_and_store,
        reference_attention.attention,
        activation.activate,
        quantized.quantized_linear_without_dot,
    )
    if not fast_dot:
        return operations
    return replace(
        operations,
        attention=attention.attention,
        quantized_linear=quantized.quantized_linear,
        tile_tokens=attention.tile_tokens,
    )
