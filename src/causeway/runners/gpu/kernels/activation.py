"""The MLP's activation, and its gate."""

import triton
import triton.language as tl
from torch import Tensor

from causeway.runners.gpu.kernels import launcher

_COLUMNS = 1024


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
    x = tl.load(source, inside, 0.0).to(tl.float32)
    if KIND == "SILU":
        x = x / (1 + tl.exp(-x))
    elif KIND == "GELU_TANH":  # (1 + tanh(u)) / 2 is the logistic function of 2u
        x = x / (1 + tl.exp(-1.59576912 * x * (1 + 0.044715 * x * x)))
    elif KIND == "GELU":
        x = x * (1 + tl.math.erf(x * 0.70710678)) / 2
    else:
        tl.static_assert(KIND == "RELU")
        x = tl.where(x < 0, 0.0, x)
    if GATED:
        x *= tl.load(source + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(out_ptr + row * WIDTH + columns, x.to(out_ptr.dtype.element_ty), inside)


def activate(x: Tensor, kind: str, gated: bool) -> Tensor:
    width = x.shape[1] // (1 + gated)
    out = x.new_empty(len(x), width)
    grid = (len(x), triton.cdiv(width, _COLUMNS))
    launcher.launch(
        _activate, grid, x, out, WIDTH=width, KIND=kind, GATED=int(gated), COLUMNS=_COLUMNS
    )
    return out
