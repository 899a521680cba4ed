"""The norms of queries and keys, RoPE and the write to the KV cache, a row to a program."""

import triton
import triton.language as tl
from torch import Tensor

from causeway.runners.gpu.kernels import launcher
from causeway.runners.gpu.tensors import AttentionLayer

_HEADS_AT_ONCE = 16


@triton.jit
def _prepare_heads(
    source_ptr: tl.tensor,
    target_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    rotation_ptr: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    PADDED: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    dims = tl.arange(0, PADDED)[None, :]
    partners = (dims + ROTARY // 2) % ROTARY  # the dimension that each one rotates with
    for first in range(0, HEADS, AT_ONCE):
        heads = first + tl.arange(0, AT_ONCE)[:, None]
        inside = (heads < HEADS) & (dims < SIZE)
        x = tl.load(source_ptr + heads * SIZE + dims, inside, 0.0).to(tl.float32)
        partner = tl.load(source_ptr + heads * SIZE + partners, inside, 0.0).to(tl.float32)
        if norm_ptr is not None:
            scale = 1 / tl.sqrt(tl.sum(x * x, 1)[:, None] / SIZE + epsilon)
            x *= scale * tl.load(norm_ptr + dims, dims < SIZE, 0.0)
            partner *= scale * tl.load(norm_ptr + partners)
        if rotation_ptr is not None:
            at = rotation_ptr + tl.program_id(0) * 2 * SIZE + dims
            x = x * tl.load(at, dims < SIZE, 0.0) + partner * tl.load(at + SIZE, dims < SIZE, 0.0)
        tl.store(target_ptr + heads * SIZE + dims, x.to(target_ptr.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["places_ptr"])
def _rope_and_store(
    qkv_ptr: tl.tensor,
    query_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    places_ptr: tl.tensor,
    rotation_ptr: tl.tensor,
    query_norm_ptr: tl.tensor,
    key_norm_ptr: tl.tensor,
    value_norm_ptr: tl.tensor,
    epsilon: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    PADDED: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    source = qkv_ptr + row * STRIDE
    target = query_ptr + row * HEADS * SIZE
    _prepare_heads(
        source, target, query_norm_ptr, rotation_ptr, epsilon, HEADS, SIZE, ROTARY, PADDED, AT_ONCE
    )
    place = tl.load(places_ptr + row) * KEY_HEADS * SIZE
    source += HEADS * SIZE
    target = keys_ptr + place
    _prepare_heads(
        source,
        target,
        key_norm_ptr,
        rotation_ptr,
        epsilon,
        KEY_HEADS,
        SIZE,
        ROTARY,
        PADDED,
        AT_ONCE,
    )
    source += KEY_HEADS * SIZE
    target = values_ptr + place
    _prepare_heads(
        source, target, value_norm_ptr, None, epsilon, KEY_HEADS, SIZE, ROTARY, PADDED, AT_ONCE
    )


def rope_and_store(
    qkv: Tensor, layer: AttentionLayer, rotation: Tensor | None, places: Tensor
) -> Tensor:
    _, key_heads, size = layer.keys.shape
    query = qkv.new_empty(len(qkv), layer.heads, size)
    norms = [
        norm.weight if norm else None
        for norm in (layer.query_norm, layer.key_norm, layer.value_norm)
    ]
    padded = triton.next_power_of_2(size)
    launcher.launch(
        _rope_and_store,
        (len(qkv),),
        *(qkv, query, layer.keys, layer.values, places, rotation, *norms),
        layer.query_norm.epsilon if layer.query_norm else 0.0,
        STRIDE=qkv.stride(0),
        HEADS=layer.heads,
        KEY_HEADS=key_heads * layer.stores,
        SIZE=size,
        ROTARY=layer.rotary or size,
        PADDED=padded,
        AT_ONCE=min(_HEADS_AT_ONCE, 4096 // padded),
        num_warps=8 if padded > 128 else 4,
        num_stages=1,
    )
    return query
