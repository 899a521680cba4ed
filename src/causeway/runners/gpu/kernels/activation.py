"""Activations: the MLP's, with its gate, and one that gates a normalised value."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from causeway.runners.gpu.kernels import launcher
from causeway.runners.gpu.tensors import NormWeights

_COLUMNS = 1024


@triton.jit
def _apply(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "SILU":
        x = x / (1 + tl.exp(-x))
    elif KIND == "GELU_TANH":  # (1 + tanh(u)) / 2 is the logistic function of 2u
        x = x / (1 + tl.exp(-1.59576912 * x * (1 + 0.044715 * x * x)))
    elif KIND == "GELU":
        x = x * (1 + tl.math.erf(x * 0.70710678)) / 2
    elif KIND == "RELU":
        x = tl.where(x < 0, 0.0, x)
    elif KIND == "SIGMOID":
        x = 1 / (1 + tl.exp(-x))
    elif KIND == "CLAMPED_SWIGLU":
        x = tl.where(x > 7, 7.0, x)
        x = x / (1 + tl.exp(-1.702 * x))
    else:
        tl.static_assert(KIND == "NONE")
    return x


@triton.jit
def _activate(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    source = x_ptr + row * WIDTH * (1 + GATED) + columns
    x = _apply(tl.load(source, inside, 0.0).to(tl.float32), KIND)
    if GATED:
        value = tl.load(source + WIDTH, inside, 0.0).to(tl.float32)
        if KIND == "CLAMPED_SWIGLU":
            value = tl.where(value > 7, 7.0, tl.where(value < -7, -7.0, value)) + 1
        x *= value
    tl.store(out_ptr + row * WIDTH + columns, x.to(out_ptr.dtype.element_ty), inside)


@triton.jit
def _elementwise(
    x_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    out_ptr: tl.tensor,
    epsilon: tl.tensor,
    scale: tl.tensor,
    STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    GATE_STEP: tl.constexpr,  # 0 if a row's gate is one number
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,  # the columns of a program, which a norm spans
    PADDED: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    lanes = tl.arange(0, PADDED)
    columns = tl.program_id(1) * RUN + lanes
    inside = (lanes < RUN) & (columns < WIDTH)
    x = tl.load(x_ptr + row * STRIDE + columns, inside, 0.0).to(tl.float32)
    if norm_ptr is not None:
        x *= tl.load(norm_ptr + lanes, inside, 0.0) / tl.sqrt(tl.sum(x * x, 0) / RUN + epsilon)
    if gate_ptr is not None:
        gate = tl.load(gate_ptr + row * GATE_STRIDE + columns * GATE_STEP, inside, 0.0)
        x *= _apply(gate.to(tl.float32), KIND)
    tl.store(out_ptr + row * WIDTH + columns, (x * scale).to(out_ptr.dtype.element_ty), inside)


def activate(x: Tensor, kind: str, gated: bool) -> Tensor:
    width = x.shape[1] // (1 + gated)
    out = x.new_empty(len(x), width)
    grid = (len(x), triton.cdiv(width, _COLUMNS))
    launcher.launch(
        _activate, grid, x, out, WIDTH=width, KIND=kind, GATED=int(gated), COLUMNS=_COLUMNS
    )
    return out


def elementwise(
    x: Tensor,
    norm: NormWeights | None,
    gate: Tensor | None,
    kind: str,
    scale: float,
    dtype: torch.dtype,
) -> Tensor:
    rows, width = x.shape
    run = len(norm.weight) if norm else _COLUMNS
    out = x.new_empty(rows, width, dtype=dtype)
    launcher.launch(
        _elementwise,
        (rows, triton.cdiv(width, run)),
        *(x, norm and norm.weight, gate, out, norm.epsilon if norm else 0.0, float(scale)),
        STRIDE=x.stride(0),
        GATE_STRIDE=0 if gate is None else gate.stride(0),
        GATE_STEP=int(gate is not None and gate.shape[1] > 1),
        WIDTH=width,
        RUN=run,
        PADDED=triton.next_power_of_2(run),
        KIND=kind,
    )
    return out
