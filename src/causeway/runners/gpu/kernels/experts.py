"""A mixture of experts in a few launches, with nothing read back, so that a graph can hold it.

A *pair* is a row and one of the experts that it chose, numbered `row * chosen + choice`. Each
expert gets a list of its pairs. A product has programs for every expert's longest possible list,
and those past the list's end leave at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from causeway.checkpoint.four_bit import GROUP
from causeway.runners.gpu.kernels import launcher
from causeway.runners.gpu.kernels.quantized import multiply_tile, planes
from causeway.runners.gpu.quantization import Quantized
from causeway.runners.gpu.tensors import Matrix, Router

_PAIRS = 512  # that are listed at a time
_INPUTS = 64
_COLUMNS = 512


@triton.jit
def _route(
    scores_ptr: tl.tensor,
    preferences_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    STRIDE: tl.constexpr,
    COUNT: tl.constexpr,
    PADDED: tl.constexpr,
    CHOSEN: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALISED: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    experts = tl.arange(0, PADDED)
    inside = experts < COUNT
    ranks = tl.load(scores_ptr + row * STRIDE + experts, inside, -float("inf"))
    if SIGMOID:
        weights = 1 / (1 + tl.exp(-ranks))
        ranks = weights + tl.load(preferences_ptr + experts, inside, -float("inf"))
    else:
        weights = tl.exp(ranks - tl.max(ranks, 0))
        weights /= tl.sum(weights, 0)
    # A score that is not finite must still leave each choice a different expert.
    ranks = tl.where(inside, tl.where(ranks > -1e30, ranks, -1e30), -float("inf"))
    choices = tl.full([PADDED], -1, tl.int32)
    for choice in range(CHOSEN):
        is_best = experts == tl.argmax(ranks, 0)
        choices = tl.where(is_best, choice, choices)
        ranks = tl.where(is_best, -float("inf"), ranks)
    if NORMALISED:
        weights /= tl.sum(tl.where(choices >= 0, weights, 0.0), 0) + 1e-6 * SIGMOID
    weights *= tl.load(scales_ptr + experts, inside, 0.0)
    tl.store(experts_ptr + row * CHOSEN + choices, experts, choices >= 0)
    tl.store(weights_ptr + row * CHOSEN + choices, weights, choices >= 0)


@triton.jit(do_not_specialize=["pairs", "rows"])
def _list_pairs(
    experts_ptr: tl.tensor,
    lists_ptr: tl.tensor,  # [experts, 1 + rows]: a count, and then that many pairs
    pairs: tl.tensor,
    rows: tl.tensor,
    PAIRS: tl.constexpr,
) -> None:
    expert = tl.program_id(0)
    lists_ptr += expert * (1 + rows)
    count = 0
    for first in range(0, pairs, PAIRS):
        pair = first + tl.arange(0, PAIRS)
        is_ours = tl.load(experts_ptr + pair, pair < pairs, -1) == expert
        places = count + tl.cumsum(is_ours.to(tl.int32), 0)
        tl.store(lists_ptr + places, pair, is_ours & (places <= rows))
        count += tl.sum(is_ours.to(tl.int32), 0)
    tl.store(lists_ptr, tl.minimum(count, rows))


@triton.jit(do_not_specialize=["rows"])
def _grouped(
    x_ptr: tl.tensor,
    lists_ptr: tl.tensor,
    weights_ptr: tl.tensor,  # or the codes, if there are scales
    scales_ptr: tl.tensor,
    table_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    plane_groups: tl.tensor,
    rows: tl.tensor,
    SHARING: tl.constexpr,  # how many pairs read each row of x
    PLANES: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    expert = tl.program_id(2)
    lists_ptr += expert * (1 + rows)
    count = tl.load(lists_ptr)
    if tl.program_id(0) * ROWS < count:
        entry = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
        has_row = entry < count
        pair = tl.load(lists_ptr + 1 + entry, has_row, 0)
        column = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
        inside = column < outputs
        own = expert.to(tl.int64) * outputs + column
        rows_ptr = x_ptr + pair // SHARING * inputs
        if scales_ptr is None:
            total = tl.zeros([ROWS, OUTPUTS], tl.float32)
            for first in range(0, inputs, INPUTS):
                at = first + tl.arange(0, INPUTS)
                x = tl.load(rows_ptr + at[None, :], has_row & (at < inputs)[None, :], 0.0)
                weights = tl.load(
                    weights_ptr + own * inputs + at[:, None], inside & (at < inputs)[:, None], 0.0
                )
                total = tl.dot(x, weights, total, input_precision="ieee")
        else:
            total = multiply_tile(
                rows_ptr,
                has_row,
                own,
                inside,
                weights_ptr,
                scales_ptr,
                table_ptr,
                inputs,
                plane_groups,
                PLANES,
                INPUTS,
            )
        if bias_ptr is not None:
            total += tl.load(bias_ptr + own, inside, 0.0).to(tl.float32)
        result = total.to(out_ptr.dtype.element_ty)
        tl.store(out_ptr + pair * outputs + column, result, has_row & inside)


@triton.jit
def _combine(
    pairs_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for choice in range(CHOSEN):
        pair = row * CHOSEN + choice
        y = tl.load(pairs_ptr + pair * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
        total += y * tl.load(weights_ptr + pair)
    tl.store(out_ptr + row * WIDTH + columns, total, columns < WIDTH)


def route(scores: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    rows, count = scores.shape
    experts = scores.new_empty(rows, router.chosen, dtype=torch.int32)
    weights = scores.new_empty(rows, router.chosen)
    launcher.launch(
        _route,
        (rows,),
        *(scores, router.preferences, router.scales, experts, weights),
        STRIDE=scores.stride(0),
        COUNT=count,
        PADDED=triton.next_power_of_2(count),
        CHOSEN=router.chosen,
        SIGMOID=int(router.sigmoid),
        NORMALISED=router.normalised,
        num_warps=1,
    )
    return experts, weights


def list_pairs(experts: Tensor, count: int) -> Tensor:
    lists = experts.new_empty(count, 1 + len(experts), dtype=torch.int32)
    launcher.launch(
        _list_pairs, (count,), experts, lists, experts.numel(), len(experts), PAIRS=_PAIRS
    )
    return lists


def grouped_linear(
    x: Tensor, lists: Tensor, pairs: int, matrix: Matrix, bias: Tensor | None
) -> Tensor:
    count, rows = len(lists), lists.shape[1] - 1
    outputs = len(matrix) // count
    out = x.new_empty(pairs, outputs)
    tile, warps = (16, 4) if pairs <= 16 * count else (64, 8)
    weights: tuple[Tensor | None, ...]
    if isinstance(matrix, Quantized):
        weights = (matrix.codes, matrix.scales, matrix.table)
        groups = matrix.codes.shape[1] // GROUP
        sizes = {"PLANES": planes(matrix), "INPUTS": GROUP}
    else:
        weights, groups, sizes = (matrix, None, None), 0, {"PLANES": 0, "INPUTS": _INPUTS}
    launcher.launch(
        _grouped,
        (triton.cdiv(rows, tile), triton.cdiv(outputs, 64), count),
        *(x, lists, *weights, bias, out, x.shape[1], outputs, groups, rows),
        SHARING=pairs // len(x),
        OUTPUTS=64,
        ROWS=tile,
        num_warps=warps,
        **sizes,
    )
    return out


def combine(pairs: Tensor, weights: Tensor) -> Tensor:
    rows, chosen = weights.shape
    width = pairs.shape[1]
    out = weights.new_empty(rows, width)
    grid = (rows, triton.cdiv(width, _COLUMNS))
    launcher.launch(
        _combine, grid, pairs, weights, out, WIDTH=width, CHOSEN=chosen, COLUMNS=_COLUMNS
    )
    return out
