"""Each Triton kernel equals its reference. Without a GPU, Triton's interpreter runs them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.gpu import DEVICE, HAS_GPU, torch

pytest.importorskip("triton")
from causeway.runners.base import BLOCK, Chunk, Query, SequenceParams, blocks_for
from causeway.runners.gpu.kernels import attention as attention_kernels
from causeway.runners.gpu.operations import REFERENCE, has_fast_dot, triton_operations
from causeway.runners.gpu.quantization import Quantized
from causeway.runners.gpu.tensors import AttentionLayer, NormWeights
from causeway.runners.torch.layout import StagedLayout
from causeway.runners.torch.slots import Slots
from causeway.runners.torch.transfer import Upload

DEVICE = torch.device(DEVICE)
TRITON = triton_operations(has_fast_dot(DEVICE))
TOLERANCE = {torch.float32: 1e-4, torch.float16: 6e-3, torch.bfloat16: 5e-2}
# The interpreter's bf16 arithmetic is wrong.
has_bf16 = HAS_GPU and has_fast_dot(DEVICE)
dtypes = st.sampled_from([torch.float32, torch.float16, *[torch.bfloat16] * has_bf16])
few = settings(max_examples=6 if HAS_GPU else 25)  # on a GPU, each example compiles a kernel


def random(*shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(DEVICE, dtype)


def assert_close(found, expected, dtype):
    assert found.dtype == expected.dtype
    torch.testing.assert_close(found, expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


@few
@given(st.integers(1, 4), st.sampled_from([64, 90, 896]), st.booleans(), st.booleans(), dtypes)
def test_add_norm(rows, width, centred, has_residual, dtype):
    x = random(rows, 16 + width, dtype=dtype)[:, 16:]  # as a key is, among queries and values
    norm = NormWeights(random(width), random(width + 1)[1:].clone() if centred else None, 1e-2)
    ours, theirs = (x.float().flip(1) + 1 if has_residual else None for _ in range(2))
    assert_close(
        TRITON.add_norm(x, ours, norm, dtype), REFERENCE.add_norm(x, theirs, norm, dtype), dtype
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("kind", ["SILU", "GELU", "GELU_TANH", "RELU"])
@pytest.mark.parametrize(("gated", "dtype"), [(True, torch.float32), (False, torch.float16)])
def test_activate(kind, gated, dtype):
    x = random(3, 2100, dtype=dtype) * 4
    assert_close(TRITON.activate(x, kind, gated), REFERENCE.activate(x, kind, gated), dtype)


heads = st.sampled_from([(1, 1), (4, 4), (6, 2), (14, 2), (20, 1)])
sizes = st.sampled_from([22, 64, 80, 128, 256])


@few
@given(heads, sizes, st.booleans(), st.booleans(), dtypes)
def test_rope_and_store(heads, size, rotates, normalises, dtype):
    queries, keys = heads
    qkv = random(3, (queries + 2 * keys) * size, dtype=dtype)
    rotation = random(3, 2, size) if rotates else None
    norms = [NormWeights(random(size) + n, None, 1e-2) if normalises else None for n in (0, 1)]
    places = torch.tensor([70, 0, 33], device=DEVICE)
    results = []
    for run in (TRITON, REFERENCE):
        layer = AttentionLayer(queries, *(qkv.new_ones(96, keys, size) for _ in "kv"), *norms)
        results.append((run.rope_and_store(qkv, layer, rotation, places), layer.keys, layer.values))
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, dtype)


def layout_for(pieces, tile_tokens):
    """Each piece is a sequence's cached and new tokens. Its blocks are scattered."""
    free = torch.randperm(40, generator=torch.Generator().manual_seed(0)).tolist()
    slots, chunks = Slots(len(pieces), 320, DEVICE), []
    for slot, (start, count) in enumerate(pieces):
        blocks = [free.pop() for _ in range(blocks_for(start + count))]
        slots.open(slot, SequenceParams(1, 1), [0] * start, blocks)
        chunks.append(Chunk(slot, start, (0,) * count, tuple(blocks[start // BLOCK :]), (Query(),)))
    staged = StagedLayout(slots, chunks, upload := Upload(), tile_tokens)
    upload.send(DEVICE)
    return staged.arrive()


starts = st.sampled_from([0, 1, 31, 32, 33, 63, 64, 65, 200])
pieces = st.lists(st.tuples(starts, st.sampled_from([1, 1, 2, 32, 35])), min_size=1, max_size=3)


@settings(few, max_examples=8 if HAS_GPU else 30)
@given(
    pieces,
    heads,
    sizes,
    st.sampled_from([0, 1, 32, 45]),
    st.sampled_from([0.0, 2.0]),
    st.sampled_from([1, 24]),
    dtypes,
)
@pytest.mark.slow
def test_attention(pieces, heads, size, window, cap, programs, dtype):
    queries, key_heads = heads
    layouts = [
        layout_for(pieces, run.tile_tokens(queries // key_heads)) for run in (TRITON, REFERENCE)
    ]
    keys = random(40 * BLOCK, key_heads, size, dtype=dtype)
    values = keys.flip(0).contiguous()
    stale = torch.ones(len(keys), dtype=torch.bool, device=DEVICE)
    stale[layout_for([(0, start + count) for start, count in pieces], None).places] = False
    keys[stale] = values[stale] = torch.nan
    query = random(len(layouts[0].tokens), queries, size, dtype=dtype)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention_kernels, "_PROGRAMS", programs)  # whole, or split
        found, expected = (
            run.attention(query, keys, values, layout, size**-0.5, window, cap)
            for run, layout in zip((TRITON, REFERENCE), layouts, strict=True)
        )
    assert_close(found, expected, dtype)


def quantized(weights, bits):
    matrix = Quantized.empty(*weights.shape, bits, DEVICE)
    matrix.fill(0, weights[:5])
    matrix.fill(5, weights[5:])
    return matrix


@few
@given(
    st.sampled_from([1, 2, 3, 9, 70]),
    st.sampled_from([(37, 90), (10, 1100), (130, 128)]),
    st.sampled_from([4, 8]),
    st.booleans(),
    st.booleans(),
    dtypes,
)
@pytest.mark.slow
def test_quantized_linear(rows, shape, bits, has_bias, fast_dot, dtype):
    weight = quantized(random(*shape) / shape[1] ** 0.5, bits)
    x = random(rows, shape[1], dtype=dtype)
    bias = random(shape[0], dtype=dtype) if has_bias else None
    found = triton_operations(fast_dot).quantized_linear(x, weight, bias)
    assert_close(found, REFERENCE.quantized_linear(x, weight, bias), dtype)


@pytest.mark.parametrize(("bits", "most_error"), [(8, 0.006), (4, 0.088)])
def test_quantised_weights_are_near_their_originals(bits, most_error):
    weights = random(45, 150) * 0.02
    weights[7] = 0
    weights[9, 3] = torch.nan
    found = quantized(weights, bits).rows(slice(None))
    assert not found[7].any()
    assert found[9, 3].isnan()
    assert (found - weights)[10:].std() < most_error * 0.02
