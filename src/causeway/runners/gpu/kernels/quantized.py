"""Products with int8 and 4-bit weights, which are widened in registers as they are read.

quantization.py has a drawing of the format.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from causeway.checkpoint.four_bit import GROUP
from causeway.runners.gpu.kernels import launcher
from causeway.runners.gpu.quantization import Quantized

_MATVEC_ROWS = 2  # up to here, tensor cores would mostly multiply padding
_MATVEC_ROWS_WITHOUT_DOT = 8
_CUBLAS_ROWS = 256  # with more, as only a prefill has, it is quicker to widen a matrix once


def planes(weight: Quantized) -> int:
    return 1 if weight.table is None else 2


@triton.jit
def _widen(
    packed: tl.tensor, scales: tl.tensor, table_ptr: tl.tensor, PLANE: tl.constexpr
) -> tl.tensor:
    if table_ptr is None:
        # As the low bits of 2 ** 23, a code is a float with no conversion, a slow instruction.
        bits = (packed.to(tl.int32) ^ 0x4B000080).to(tl.float32, bitcast=True)
        levels = bits - 8388736.0
    else:
        levels = tl.load(table_ptr + ((packed.to(tl.int32) >> (4 * PLANE)) & 15))
    return levels * scales.to(tl.float32)


@triton.jit
def _matvec(
    x_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    table_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    plane_groups: tl.tensor,
    PLANES: tl.constexpr,
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Tiles are [OUTPUTS, GROUPS, GROUP]. Rows lead the grid, to share weights in L2."""
    row = tl.program_id(0)
    columns = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    column = columns[:, None, None].to(tl.int64)
    lane = tl.arange(0, GROUP)[None, None, :]
    total = tl.zeros([OUTPUTS, GROUPS, GROUP], tl.float32)
    for first in range(0, plane_groups, GROUPS):
        group = first + tl.arange(0, GROUPS)[None, :, None]
        inside = (column < outputs) & (group < plane_groups)
        packed = tl.load(codes_ptr + (column * plane_groups + group) * GROUP + lane, inside, 0)
        for plane in tl.static_range(PLANES):
            scales = tl.load(
                scales_ptr + (column * PLANES + plane) * plane_groups + group, inside, 0.0
            )
            at = (plane * plane_groups + group) * GROUP + lane
            x = tl.load(x_ptr + row * inputs + at, at < inputs, 0.0).to(tl.float32)
            total += _widen(packed, scales, table_ptr, plane) * x
    sums = tl.sum(tl.sum(total, 2), 1)
    if bias_ptr is not None:
        sums += tl.load(bias_ptr + columns, columns < outputs, 0.0).to(tl.float32)
    tl.store(
        out_ptr + row * outputs + columns, sums.to(out_ptr.dtype.element_ty), columns < outputs
    )


@triton.jit
def multiply_tile(
    rows_ptr: tl.tensor,  # [ROWS, 1]: where each row of inputs begins
    has_row: tl.tensor,
    column: tl.tensor,  # [1, OUTPUTS]: rows of the matrix, in int64
    has_column: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    table_ptr: tl.tensor,
    inputs: tl.tensor,
    plane_groups: tl.tensor,
    PLANES: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    codes_ptr += column * plane_groups * GROUP + tl.arange(0, GROUP)[:, None]
    total = tl.zeros([has_row.shape[0], has_column.shape[1]], tl.float32)
    for group in range(plane_groups):
        packed = tl.load(codes_ptr + group * GROUP, has_column, 0)
        for plane in tl.static_range(PLANES):
            scales = tl.load(
                scales_ptr + (column * PLANES + plane) * plane_groups + group, has_column, 0.0
            )
            at = (plane * plane_groups + group) * GROUP + tl.arange(0, GROUP)[None, :]
            x = tl.load(rows_ptr + at, has_row & (at < inputs), 0.0)
            weights = _widen(packed, scales, table_ptr, plane).to(x.dtype)
            total = tl.dot(x, weights, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    table_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    plane_groups: tl.tensor,
    rows: tl.tensor,
    PLANES: tl.constexpr,
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    inside = column < outputs
    total = multiply_tile(
        x_ptr + row * inputs,
        row < rows,
        column.to(tl.int64),
        inside,
        codes_ptr,
        scales_ptr,
        table_ptr,
        inputs,
        plane_groups,
        PLANES,
        GROUP,
    )
    if bias_ptr is not None:
        total += tl.load(bias_ptr + column, inside, 0.0).to(tl.float32)
    result = total.to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + row * outputs + column, result, (row < rows) & inside)


@triton.jit
def _dequantize(
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    table_ptr: tl.tensor,
    out_ptr: tl.tensor,
    inputs: tl.tensor,
    plane_groups: tl.tensor,
    PLANES: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    column = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[:, None]
    lane = tl.arange(0, GROUP)[None, :]
    inside = group < plane_groups
    packed = tl.load(codes_ptr + (column * plane_groups + group) * GROUP + lane, inside, 0)
    for plane in tl.static_range(PLANES):
        scales = tl.load(scales_ptr + (column * PLANES + plane) * plane_groups + group, inside, 0.0)
        at = (plane * plane_groups + group) * GROUP + lane
        weights = _widen(packed, scales, table_ptr, plane).to(out_ptr.dtype.element_ty)
        tl.store(out_ptr + column * inputs + at, weights, inside & (at < inputs))


def quantized_linear(x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    if len(x) <= _MATVEC_ROWS:
        return _multiply(_matvec, x, weight, bias, 1, OUTPUTS=4, GROUPS=16)
    if len(x) > _CUBLAS_ROWS:
        return _through_cublas(x, weight, bias)
    rows, warps = (16, 4) if len(x) <= 32 else (64, 8)
    return _multiply(
        _matmul, x, weight, bias, rows, len(x), OUTPUTS=2 * rows, ROWS=rows, num_warps=warps
    )


def quantized_linear_without_dot(x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    """For a GPU whose tensor cores only cuBLAS can use."""
    if len(x) <= _MATVEC_ROWS_WITHOUT_DOT:
        return _multiply(_matvec, x, weight, bias, 1, OUTPUTS=4, GROUPS=16)
    return _through_cublas(x, weight, bias)


def _through_cublas(x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    outputs, plane = weight.codes.shape
    whole = x.new_empty(outputs, weight.inputs)
    arguments = (weight.codes, weight.scales, weight.table, whole, weight.inputs, plane // GROUP)
    grid = (outputs, triton.cdiv(plane, 32 * GROUP))
    launcher.launch(_dequantize, grid, *arguments, PLANES=planes(weight), GROUP=GROUP, GROUPS=32)
    return torch.nn.functional.linear(x, whole, bias)


def _multiply(
    kernel: object,
    x: Tensor,
    weight: Quantized,
    bias: Tensor | None,
    tile_rows: int,
    *more: int,
    **tile: int,
) -> Tensor:
    outputs, plane = weight.codes.shape
    out = x.new_empty(len(x), outputs)
    # The grid's second side may not pass 65,535, which a large vocabulary would.
    while triton.cdiv(outputs, tile["OUTPUTS"]) > 65_535:
        tile["OUTPUTS"] *= 2
    grid = (triton.cdiv(len(x), tile_rows), triton.cdiv(outputs, tile["OUTPUTS"]))
    pointers = (x, weight.codes, weight.scales, weight.table, bias, out)
    sizes = (weight.inputs, outputs, plane // GROUP, *more)
    launcher.launch(kernel, grid, *pointers, *sizes, PLANES=planes(weight), GROUP=GROUP, **tile)
    return out
