"""Our RMS norm in place of a model's own, which is six small operations of PyTorch's.

Such classes differ in details, so each module is first tried on noise. It is replaced only during
one of our passes, and its weight is read at each call.
"""

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from causeway.runners.transformers.layers import RUNNING, Normalize

_settings: WeakKeyDictionary[nn.Module, tuple[float, float] | None] = WeakKeyDictionary()


def hook_into(model: nn.Module) -> None:
    kinds: set[type] = {type(module) for module in model.modules()}
    for kind in kinds:
        if kind.__name__.endswith("RMSNorm") and kind.__module__.startswith("transformers."):
            _hook_into_class(kind)


@functools.cache
def _hook_into_class(kind: Any) -> None:
    theirs = kind.forward

    @functools.wraps(theirs)
    def forward(module: Any, *arguments: Any, **named: Any) -> Any:
        ours = (layers := RUNNING.get()) and layers.normalize
        if ours and len(arguments) == 1 and not named:
            if module not in _settings:
                _settings[module] = _find_settings(module, theirs, ours, arguments[0])
            if settings := _settings[module]:
                return ours(arguments[0], module.weight, *settings)
        return theirs(module, *arguments, **named)

    kind.forward = forward


def _find_settings(
    module: nn.Module, theirs: Callable[..., Tensor], ours: Normalize, x: Tensor
) -> tuple[float, float] | None:
    """Return what is added to the weight, and the epsilon, with which ours agrees with theirs."""
    weight = getattr(module, "weight", None)
    if not isinstance(weight, Tensor) or weight.shape != x.shape[-1:]:
        return None
    noise = torch.randn(2, *x.shape[1:], generator=torch.Generator().manual_seed(0)) + 0.5
    noise[1] *= 1e-3  # where the epsilon matters
    expected = theirs(module, noise)
    for epsilon in (value for value in vars(module).values() if isinstance(value, float)):
        for offset in (0.0, 1.0):
            if torch.allclose(ours(noise, weight, offset, epsilon), expected, 1e-5, 1e-7):
                return offset, epsilon
    return None
