"""A draw from the whole vocabulary under `top_p` and `min_p`, with no sort: a row to a program.

The Gumbel-max winner is in the nucleus if the likelier tokens hold less than `top_p` of the mass.
If they hold more, neither it nor any token as unlikely is, and the draw is repeated without them.
With the same noise, that ends at the nucleus's own winner, most often in the first round.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from causeway.runners.gpu.kernels import launcher

_COLUMNS = 2048


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x.to(tl.uint32) ^ (x.to(tl.uint32) >> 15)) * 0x735A2D97
    return x.to(tl.uint32) ^ (x.to(tl.uint32) >> 15)


@triton.jit
def _waiting_times(tokens: tl.tensor, keys_ptr: tl.tensor) -> tl.tensor:
    """The noise of `runners/torch/noise.py`."""
    x = _mix(tokens.to(tl.uint32) ^ tl.load(keys_ptr).to(tl.uint32))
    x = _mix(x ^ tl.load(keys_ptr + 1).to(tl.uint32))
    u = tl.minimum(((x >> 1).to(tl.float32) + 0.5) / 2147483648.0, 0.99999994)
    return tl.where(u < 0.01, u * (1 + u * (0.5 + u / 3)), -tl.log(1 - u))  # -log1p(-u)


@triton.jit(do_not_specialize=["filters_ptr", "keys_ptr"])
def _draw(
    logits_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    filters_ptr: tl.tensor,  # [rows, 4]: temperature, top_p, min_p, and one that is not read
    keys_ptr: tl.tensor,
    out_ptr: tl.tensor,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits_ptr += row.to(tl.int64) * SIZE
    peak = tl.load(peaks_ptr + row)
    temperature = tl.load(filters_ptr + 4 * row)
    top_p = tl.load(filters_ptr + 4 * row + 1)
    min_p = tl.load(filters_ptr + 4 * row + 2)
    floor = tl.full([], -float("inf"), tl.float32)  # the logit of the last token that was refused
    winner = tl.zeros([], tl.int32)
    searching = tl.full([], 1, tl.int32)
    while searching > 0:
        best = tl.zeros([COLUMNS], tl.float32)
        best_tokens = tl.zeros([COLUMNS], tl.int32)
        for first in range(0, SIZE, COLUMNS):
            tokens = first + tl.arange(0, COLUMNS)
            logits = tl.load(logits_ptr + tokens, tokens < SIZE, -float("inf"))
            weights = tl.exp((logits - peak) / temperature)
            scores = weights / _waiting_times(tokens, keys_ptr + 2 * row)
            wins = (logits > floor) & (weights >= min_p) & (scores > best)
            best = tl.where(wins, scores, best)
            best_tokens = tl.where(wins, tokens, best_tokens)
        winner = tl.max(tl.where(best == tl.max(best, 0), best_tokens, 0), 0)
        floor = tl.load(logits_ptr + winner)

        searching = tl.zeros([], tl.int32)
        if (top_p < 1) & (tl.max(best, 0) > 0):
            likelier = tl.zeros([COLUMNS], tl.float32)
            total = tl.zeros([COLUMNS], tl.float32)
            for first in range(0, SIZE, COLUMNS):
                tokens = first + tl.arange(0, COLUMNS)
                logits = tl.load(logits_ptr + tokens, tokens < SIZE, -float("inf"))
                weights = tl.exp((logits - peak) / temperature)
                likelier += tl.where(logits > floor, weights, 0.0)
                total += weights
            searching = (tl.sum(likelier, 0) >= top_p * tl.sum(total, 0)).to(tl.int32)
            searching = tl.where(floor < peak, searching, 0)
    tl.store(out_ptr + row, winner)


def draw_from_nucleus(logits: Tensor, peaks: Tensor, filters: Tensor, keys: Tensor) -> Tensor:
    rows, size = logits.shape
    out = logits.new_empty(rows, dtype=torch.long)
    columns = min(_COLUMNS, triton.next_power_of_2(size))
    arguments = (logits, peaks, filters, keys, out)
    launcher.launch(_draw, (rows,), *arguments, SIZE=size, COLUMNS=columns, num_warps=16)
    return out
