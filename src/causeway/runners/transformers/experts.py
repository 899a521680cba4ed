"""A mixture's experts on our grouped products, through transformers' `ExpertsInterface`."""

from typing import Any

import torch
import transformers
from torch import Tensor

from causeway.runners.transformers.packed import Packed

IMPLEMENTATION = "causeway"
_INTERFACE = getattr(transformers.integrations, "ExpertsInterface", None)


def _project(module: Any, name: str, x: Tensor, chosen: Tensor) -> Tensor:
    y: Tensor = getattr(module, name).matrices.product.grouped(x, chosen)
    return y + getattr(module, f"{name}_bias")[chosen.flatten()] if module.has_bias else y


def _forward(module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """x: [rows, width]. chosen, weights: [rows, experts that a row chooses]."""
    first = "gate_up_proj" if module.has_gate else "up_proj"
    if not all(isinstance(getattr(module, name), Packed) for name in (first, "down_proj")):
        own: Tensor = type(module).forward.__wrapped__(module, x, chosen, weights)
        return own
    y = _project(module, first, x, chosen)
    y = module._apply_gate(y) if module.has_gate else module.act_fn(y)
    y = _project(module, "down_proj", y, chosen)
    if getattr(module, "has_post_expert_norm", False):
        y = module._apply_post_expert_norm(y, chosen.flatten())
    return torch.bmm(weights[:, None].to(y.dtype), y.view(*chosen.shape, -1))[:, 0]


def has_interface(model: torch.nn.Module) -> bool:
    return any(hasattr(module, "has_gate") for module in model.modules())


if _INTERFACE:
    _INTERFACE.register(IMPLEMENTATION, _forward)
