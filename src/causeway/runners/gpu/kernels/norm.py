"""The residual add and the norm that follows it, a row to a program."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from causeway.runners.gpu.kernels import launcher
from causeway.runners.gpu.tensors import NormWeights


@triton.jit
def _add_norm(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    epsilon: tl.tensor,
    STRIDE: tl.constexpr,  # of x, which may be some columns of a wider tensor
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    at = tl.program_id(0) * WIDTH + columns
    x = tl.load(x_ptr + tl.program_id(0) * STRIDE + columns, inside, 0.0).to(tl.float32)
    if residual_ptr is not None:
        x += tl.load(residual_ptr + at, inside, 0.0)
        tl.store(residual_ptr + at, x, inside)
    if bias_ptr is not None:
        x = tl.where(inside, x - tl.sum(x, 0) / WIDTH, 0.0)
    x *= tl.load(weight_ptr + columns, inside, 0.0) / tl.sqrt(tl.sum(x * x, 0) / WIDTH + epsilon)
    if bias_ptr is not None:
        x += tl.load(bias_ptr + columns, inside, 0.0)
    tl.store(out_ptr + at, x.to(out_ptr.dtype.element_ty), inside)


def add_norm(x: Tensor, residual: Tensor | None, norm: NormWeights, dtype: torch.dtype) -> Tensor:
    rows, width = x.shape
    out = x.new_empty(rows, width, dtype=dtype)
    padded = triton.next_power_of_2(width)
    pointers = (x, residual, norm.weight, norm.bias, out)
    warps = min(16, max(4, padded // 512))
    sizes = {"STRIDE": x.stride(0), "WIDTH": width, "PADDED": padded}
    launcher.launch(_add_norm, (rows,), *pointers, norm.epsilon, **sizes, num_warps=warps)
    return out
