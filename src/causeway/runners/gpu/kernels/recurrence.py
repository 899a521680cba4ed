"""Convolutions and the delta rule. A program walks one part of a state through one chunk."""

import triton
import triton.language as tl
from torch import Tensor

from causeway.runners.gpu.kernels import launcher
from causeway.runners.torch.layout import Layout
from causeway.runners.torch.recurrence import Convolution, DeltaRule

_CHANNELS = 128
_ROWS = 16  # that a convolution takes at a time
_STATE_TILE = 4096  # numbers of the delta rule's state that one program holds in registers
_UNALIGNED = ["segments_ptr", "slots_ptr", "positions_ptr"]


@triton.jit
def _inputs(
    x_ptr: tl.tensor,
    state_ptr: tl.tensor,
    rows: tl.tensor,
    inside: tl.tensor,
    oldest: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """Rows before the chunk's first come from the state. Those before `oldest` are zeros."""
    new = tl.load(x_ptr + rows * STRIDE, inside & (rows >= 0), 0.0).to(tl.float32)
    is_state = inside & (rows < 0) & (rows >= oldest)
    return new + tl.load(state_ptr + (rows + TAPS - 1) * WIDTH, is_state, 0.0)


@triton.jit(do_not_specialize=_UNALIGNED)
def _convolve(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    states_ptr: tl.tensor,
    out_ptr: tl.tensor,
    segments_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    PADDED_TAPS: tl.constexpr,
    SILU: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    segment = segments_ptr + tl.program_id(0) * 5
    first_row = tl.load(segment)
    count = tl.load(segment + 1).to(tl.int32)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    oldest = -tl.load(positions_ptr + first_row)
    x_ptr += first_row * STRIDE + channels
    state_ptr = states_ptr + tl.load(slots_ptr + first_row) * (TAPS - 1) * WIDTH + channels

    for first in range(0, count, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        inside = (rows < count) & (channels < WIDTH)
        total = tl.zeros([ROWS, CHANNELS], tl.float32)
        if bias_ptr is not None:
            total += tl.load(bias_ptr + channels, channels < WIDTH, 0.0)
        for tap in tl.static_range(TAPS):
            x = _inputs(
                x_ptr, state_ptr, rows + tap + 1 - TAPS, inside, oldest, STRIDE, WIDTH, TAPS
            )
            total += x * tl.load(weight_ptr + tap * WIDTH + channels, channels < WIDTH, 0.0)
        if SILU:
            total = total / (1 + tl.exp(-total))
        out = out_ptr + (first_row + rows) * WIDTH + channels
        tl.store(out, total.to(out_ptr.dtype.element_ty), inside)

    taps = tl.arange(0, PADDED_TAPS)[:, None]
    inside = (taps < TAPS - 1) & (channels < WIDTH)
    committed, snapshot_at = tl.load(segment + 2), tl.load(segment + 3)
    copies = inside & (tl.full([PADDED_TAPS, 1], 0, tl.int64) <= snapshot_at)
    kept = _inputs(
        x_ptr, state_ptr, committed + taps + 1 - TAPS, inside, oldest, STRIDE, WIDTH, TAPS
    )
    copy = _inputs(
        x_ptr, state_ptr, snapshot_at + taps + 1 - TAPS, copies, oldest, STRIDE, WIDTH, TAPS
    )
    tl.debug_barrier()  # every thread has read the state before any writes it
    tl.store(state_ptr + taps * WIDTH, kept, inside)
    tl.store(
        states_ptr + (tl.load(segment + 4) * (TAPS - 1) + taps) * WIDTH + channels, copy, copies
    )


@triton.jit(do_not_specialize=_UNALIGNED)
def _delta_rule(
    x_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    rates_ptr: tl.tensor,
    time_bias_ptr: tl.tensor,
    states_ptr: tl.tensor,
    out_ptr: tl.tensor,
    segments_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CORRECTS: tl.constexpr,
    DECAYS_BY_KEY: tl.constexpr,
    PADDED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    segment = segments_ptr + tl.program_id(0) * 5
    first_row, count = tl.load(segment), tl.load(segment + 1).to(tl.int32)
    committed, snapshot_at = tl.load(segment + 2), tl.load(segment + 3)
    head = tl.program_id(1)
    dims = tl.arange(0, PADDED)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (dims < KEY_SIZE)[:, None] & (columns < VALUE_SIZE)[None, :]
    states_ptr += (head * KEY_SIZE + dims[:, None]) * VALUE_SIZE + columns[None, :]
    state_ptr = states_ptr + tl.load(slots_ptr + first_row) * (HEADS * KEY_SIZE * VALUE_SIZE)
    state = tl.load(state_ptr, inside, 0.0)
    state = tl.where(tl.load(positions_ptr + first_row) > 0, state, 0.0)

    for done in range(count):
        if done == snapshot_at:
            tl.store(
                states_ptr + tl.load(segment + 4) * (HEADS * KEY_SIZE * VALUE_SIZE), state, inside
            )
        row = first_row + done
        at = x_ptr + row * STRIDE + head // (HEADS // KEY_HEADS) * KEY_SIZE + dims
        query = tl.load(at, dims < KEY_SIZE, 0.0).to(tl.float32)
        key = tl.load(at + KEY_HEADS * KEY_SIZE, dims < KEY_SIZE, 0.0).to(tl.float32)
        values = x_ptr + row * STRIDE + 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + columns
        change = tl.load(values, columns < VALUE_SIZE, 0.0).to(tl.float32)
        gates = gates_ptr + row * GATE_STRIDE
        beta = tl.load(gates + head).to(tl.float32)
        if DECAYS_BY_KEY:
            decays = tl.load(gates + HEADS + head * KEY_SIZE + dims, dims < KEY_SIZE, 0.0)
            state *= tl.exp(decays.to(tl.float32))[:, None]
        else:
            decay = tl.load(gates + HEADS + head).to(tl.float32)
            if rates_ptr is not None:
                decay += tl.load(time_bias_ptr + head)
                softplus = tl.maximum(decay, 0.0) + tl.log(1 + tl.exp(-tl.abs(decay)))
                decay = tl.load(rates_ptr + head) * softplus
                beta = 1 / (1 + tl.exp(-beta))
            state *= tl.exp(decay)
        if CORRECTS:
            query /= tl.sqrt((tl.sum(query * query, 0) + 1e-6) * KEY_SIZE)
            key /= tl.sqrt(tl.sum(key * key, 0) + 1e-6)
            change -= tl.sum(state * key[:, None], 0)
        state += key[:, None] * (change * beta)[None, :]
        result = tl.sum(state * query[:, None], 0).to(out_ptr.dtype.element_ty)
        tl.store(
            out_ptr + (row * HEADS + head) * VALUE_SIZE + columns, result, columns < VALUE_SIZE
        )
        if done + 1 == committed:
            tl.store(state_ptr, state, inside)


def convolve(x: Tensor, layer: Convolution, states: Tensor, layout: Layout) -> Tensor:
    assert layout.segments is not None
    taps, width = layer.weight.shape
    out = x.new_empty(len(x), width)
    launcher.launch(
        _convolve,
        (len(layout.segments), triton.cdiv(width, _CHANNELS)),
        *(x, layer.weight, layer.bias, states, out),
        *(layout.segments, layout.slots, layout.positions),
        STRIDE=x.stride(0),
        WIDTH=width,
        TAPS=taps,
        PADDED_TAPS=triton.next_power_of_2(taps),
        SILU=layer.activation == "SILU",
        ROWS=_ROWS,
        CHANNELS=_CHANNELS,
    )
    return out


def delta_rule(
    x: Tensor, gates: Tensor, layer: DeltaRule, states: Tensor, layout: Layout
) -> Tensor:
    assert layout.segments is not None
    _, heads, key_size, value_size = states.shape
    padded = triton.next_power_of_2(key_size)
    columns = min(_STATE_TILE // padded, triton.next_power_of_2(value_size))
    out = x.new_empty(len(x), heads * value_size)
    launcher.launch(
        _delta_rule,
        (len(layout.segments), heads, triton.cdiv(value_size, columns)),
        *(x, gates, layer.rates, layer.time_bias, states, out),
        *(layout.segments, layout.slots, layout.positions),
        STRIDE=x.stride(0),
        GATE_STRIDE=gates.stride(0),
        KEY_HEADS=layer.key_heads,
        HEADS=heads,
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        CORRECTS=layer.corrects,
        DECAYS_BY_KEY=gates.shape[1] > 2 * heads,
        PADDED=padded,
        COLUMNS=columns,
    )
    return out
