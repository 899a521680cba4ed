"""Paged attention over a ragged batch. It reads the cache in place, through the block table.

A program takes one tile, which is some tokens of one sequence, and one key head, so a key is read
once for all the queries that share it. A tile's keys are split among several programs where tiles
are too few to fill the GPU, or where its sequence is long, so that the others do not wait for it.
A second kernel merges the results.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from causeway.runners.base import BLOCK
from causeway.runners.gpu.kernels import launcher
from causeway.runners.torch.attention import Scoring
from causeway.runners.torch.layout import Layout

_TILE_QUERIES = 64
_LEAST_TILE = 16  # the shortest side that `tl.dot` takes
_PROGRAMS = 256  # enough to fill a GPU: about two for each multiprocessor of an H100
_MOST_SPLITS = 32
_SPLIT_KEYS = 2048  # a sequence gets a program for each run of this many, as far as there are any
_SPLIT_ROWS = 2048  # rows times splits, which bounds the memory of their results


@triton.jit(do_not_specialize=["slots_ptr", "positions_ptr", "tiles_ptr", "table_width", "fewest"])
def _attend(
    query_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    out_ptr: tl.tensor,
    log_sums_ptr: tl.tensor,
    table_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    ahead_ptr: tl.tensor,
    table_width: tl.tensor,
    fewest: tl.tensor,  # splits
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    CAP: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    PER_KEY: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    PAGE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SPLIT_KEYS: tl.constexpr,
) -> None:
    first_row = tl.program_id(0)
    count = 1
    if tiles_ptr is not None:
        count = tl.load(tiles_ptr + 2 * first_row + 1).to(tl.int32)
        first_row = tl.load(tiles_ptr + 2 * first_row).to(tl.int32)
    key_head = tl.program_id(1)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    table_ptr += tl.load(slots_ptr + first_row) * table_width
    first_position = tl.load(positions_ptr + first_row).to(tl.int32)

    # The tile's queries go token by token, and within a token head by head.
    tokens = tl.arange(0, QUERIES) // PER_KEY
    heads = ((first_row + tokens) * KEY_HEADS + key_head) * PER_KEY + tl.arange(
        0, QUERIES
    ) % PER_KEY
    dims = tl.arange(0, PADDED)

    oldest = 0
    if WINDOW:
        oldest = tl.maximum(0, first_position + 1 - WINDOW)
    begin = oldest // KEYS * KEYS
    end = first_position + count
    if ahead_ptr is not None:  # an image's tokens may see later ones
        end += tl.load(ahead_ptr + first_row + count - 1).to(tl.int32)
    used = tl.minimum(splits, tl.maximum(fewest, tl.cdiv(end - begin, SPLIT_KEYS)))
    share = tl.cdiv(end - begin, KEYS * used) * KEYS
    begin += split * share
    end = tl.minimum(end, begin + share)
    # A split with no keys reads no query and writes no result.
    inside = (tokens < tl.where(begin < end, count, 0))[:, None] & (dims < SIZE)[None, :]
    query = tl.load(query_ptr + heads[:, None] * SIZE + dims[None, :], inside, 0.0)

    peak = tl.full([QUERIES], -1e30, tl.float32)
    mass = tl.zeros([QUERIES], tl.float32)
    if sinks_ptr is not None:  # a sink counts as one more key, of the first split
        peak = tl.where(split == 0, tl.load(sinks_ptr + heads % (KEY_HEADS * PER_KEY)), peak)
        mass = tl.where(split == 0, mass + 1, mass)
    total = tl.zeros([QUERIES, PADDED], tl.float32)
    for first_key in range(begin, end, KEYS):
        seen = first_key + tl.arange(0, KEYS)
        blocks = tl.load(table_ptr + seen // PAGE, seen < end, 0).to(tl.int64)
        places = ((blocks * PAGE + seen % PAGE) * KEY_HEADS + key_head) * SIZE
        # A stale key might hold NaN.
        stored = ((seen >= oldest) & (seen < end))[:, None] & (dims < SIZE)[None, :]
        keys = tl.load(keys_ptr + places[:, None] + dims[None, :], stored, 0.0)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        if CAP > 0:
            scores = CAP - 2 * CAP / (tl.exp(scores * (2 / CAP)) + 1)  # CAP * tanh(scores / CAP)
        age = (first_position + tokens)[:, None] - seen[None, :]
        visible = age >= 0
        if ahead_ptr is not None:
            ahead = tl.load(ahead_ptr + first_row + tokens, tokens < count, 0).to(tl.int32)
            visible = age >= -ahead[:, None]
        if CHUNKED:
            visible = visible & (age <= ((first_position + tokens) % WINDOW)[:, None])
        elif WINDOW:
            visible = visible & (age < WINDOW)
        scores = tl.where(visible, scores, -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - new_peak[:, None])
        fade = tl.exp(peak - new_peak)
        values = tl.load(values_ptr + places[:, None] + dims[None, :], stored, 0.0)
        total = tl.dot(
            weights.to(values.dtype), values, total * fade[:, None], input_precision="ieee"
        )
        mass = mass * fade + tl.sum(weights, 1)
        peak = new_peak

    mass = tl.maximum(mass, 1e-30)  # a split may hold no key that a query sees
    parts = heads * splits + split
    result = (total / mass[:, None]).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + parts[:, None] * SIZE + dims[None, :], result, inside)
    if log_sums_ptr is not None:
        tl.store(log_sums_ptr + parts, peak + tl.log(mass), tokens < count)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts_ptr: tl.tensor,
    log_sums_ptr: tl.tensor,
    out_ptr: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    present = tl.arange(0, MOST_SPLITS) < splits
    parts = head * splits + tl.arange(0, MOST_SPLITS)
    dims = tl.arange(0, PADDED)
    log_sums = tl.load(log_sums_ptr + parts, present, -float("inf"))
    weights = tl.exp(log_sums - tl.max(log_sums, 0))
    inside = (weights > 0)[:, None] & (dims < SIZE)[None, :]
    results = tl.load(parts_ptr + parts[:, None] * SIZE + dims[None, :], inside, 0.0)
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out_ptr + head * SIZE + dims, merged.to(out_ptr.dtype.element_ty), dims < SIZE)


def tile_tokens(per_key: int, size: int) -> int:
    """Return the most tokens in a tile, where `per_key` query heads share each key head."""
    return max(1, (_TILE_QUERIES if size <= 256 else _LEAST_TILE) // per_key)


def attention(
    query: Tensor, keys: Tensor, values: Tensor, layout: Layout, scoring: Scoring
) -> Tensor:
    rows, heads, size = query.shape
    key_heads = keys.shape[1]
    per_key = heads // key_heads
    tiles = rows if layout.tiles is None else len(layout.tiles)
    queries = per_key * (1 if layout.tiles is None else tile_tokens(per_key, size))
    padded = max(_LEAST_TILE, triton.next_power_of_2(size))
    # The grid depends on the batch's shape and not on its lengths, so that a graph can hold it.
    fewest = max(1, min(_MOST_SPLITS, _PROGRAMS // (tiles * key_heads)))
    longest = scoring.window or layout.block_table.shape[1] * BLOCK
    splits = max(fewest, min(_MOST_SPLITS, _SPLIT_ROWS // rows, triton.cdiv(longest, _SPLIT_KEYS)))

    out = parts = torch.empty_like(query)
    log_sums = None
    if splits > 1:
        parts = query.new_empty(rows * heads, splits, size, dtype=torch.float32)
        log_sums = parts.new_empty(rows * heads, splits)
    is_wide = padded * query.element_size() > 256
    launcher.launch(
        _attend,
        (tiles, key_heads, splits),
        *(query, keys, values, parts, log_sums),
        *(layout.block_table, layout.slots, layout.positions, layout.tiles, scoring.sinks),
        layout.ahead(scoring.window > 0),
        layout.block_table.shape[1],
        fewest,
        float(scoring.scale),
        WINDOW=scoring.window,
        CHUNKED=scoring.chunked,
        CAP=float(scoring.cap),
        KEY_HEADS=key_heads,
        PER_KEY=per_key,
        SIZE=size,
        PADDED=padded,
        PAGE=BLOCK,
        QUERIES=max(_LEAST_TILE, triton.next_power_of_2(queries)),
        # The larger tile of keys, where no GPU spills registers with it.
        KEYS=64 if padded == 128 and not is_wide and queries <= 32 else 32 if padded <= 256 else 16,
        SPLIT_KEYS=_SPLIT_KEYS,
        num_warps=8 if is_wide else 4,
        num_stages=2,
    )
    if splits > 1:
        sizes = {"SIZE": size, "PADDED": padded, "MOST_SPLITS": _MOST_SPLITS}
        launcher.launch(_merge, (rows * heads,), parts, log_sums, out, splits, **sizes)
    return out
