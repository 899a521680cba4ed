"""Our kernels in place of the functions that transformers lets kernels replace.

Each modelling file has its own copy of them. They are replaced only during one of our passes.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from causeway.base.errors import UnsupportedError
from causeway.runners.torch.recurrence import Convolution
from causeway.runners.transformers.layers import RUNNING, Layers

_ACTIVATIONS = {None: "NONE", "silu": "SILU", "swish": "SILU"}


def _convolve(
    layers: Layers,
    conv1d: Any,
    hidden_states: Tensor,  # [batch, channels, tokens]
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    *_: Any,
    **__: Any,
) -> Tensor:
    def settings() -> Convolution:
        if activation not in _ACTIVATIONS:
            raise UnsupportedError(f"its convolution ends in {activation}")
        bias = None if conv1d.bias is None else conv1d.bias.float()
        weight = conv1d.weight[:, 0].T.float().contiguous()
        return Convolution(weight, bias, _ACTIVATIONS[activation])

    rows = hidden_states.mT
    result: Tensor = layers.convolve(rows.flatten(0, 1), settings)
    return result.view(rows.shape).mT


def _delta_rule(
    layers: Layers,
    query: Tensor,  # [batch, tokens, heads, size]
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    if not use_qk_l2norm_in_kernel:
        raise UnsupportedError("its delta rule does not normalise its keys")
    gates = (one.reshape(*value.shape[:3], -1) for one in (beta, g))
    inputs = [one.flatten(0, 1) for one in (query, key, value, *gates)]
    return layers.delta_rule(inputs, corrects=True).view(value.shape), None


def _mamba2(
    layers: Layers, module: Any, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, *_: Any, **__: Any
) -> Tensor:
    """Mamba-2 is the delta rule without its correction."""
    dt = functional.softplus(dt.float() + module.dt_bias).clamp(*module.time_step_limit)
    dt = dt.flatten(0, 1)[..., None]
    query, key = (one.reshape(len(dt), -1, module.ssm_state_size) for one in (c, b))
    value = x.reshape(*dt.shape[:2], -1)
    decay = dt * -module.A_log.float().exp()[:, None]
    y: Tensor = layers.delta_rule([query, key, value, dt, decay], corrects=False)
    return y.view(value.shape).addcmul(value, module.D[:, None]).view(x.shape)


def _mamba(
    layers: Layers,
    module: Any,
    x: Tensor,  # [batch, channels, tokens], like dt and the gate
    dt: Tensor,
    b: Tensor,  # [batch, tokens, state size], like c
    c: Tensor,
    gate: Tensor,
    *_: Any,
    **__: Any,
) -> Tensor:
    rates, bias = -module.A_log.float().exp(), module.dt_proj.bias
    inputs, dt, b, c = (one.flatten(0, 1).float() for one in (x.mT, dt.mT, b, c))
    dt = functional.softplus(dt if bias is None else dt + bias)[..., None]

    def advance(state: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        outputs = []
        for row in range(rows.start, rows.stop):
            state = (dt[row] * rates).exp_().mul_(state).addcmul_(scaled[row], b[row])
            outputs.append(state @ c[row])
        return state, torch.stack(outputs)

    scaled = dt * inputs[..., None]
    y: Tensor = layers.scan(advance, rates.shape, x.device) + inputs * module.D
    return y.view(x.mT.shape).mT.to(x.dtype) * functional.silu(gate)


_OURS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_forward": _convolve,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_scan_forward": _mamba2,
    "mamba_scan_forward": _mamba,
}


def hook_into(model: torch.nn.Module) -> None:
    for name in {type(module).__module__ for module in model.modules()}:
        _hook_into_file(name)


@functools.cache
def _hook_into_file(name: str) -> None:
    functions = vars(sys.modules[name])
    for key in functions.keys() & _OURS:
        functions[key] = functools.partial(_either, functions[key], _OURS[key])


def _either(theirs: Any, ours: Any, *arguments: Any, **named: Any) -> Any:
    layers = RUNNING.get()
    return theirs(*arguments, **named) if layers is None else ours(layers, *arguments, **named)
