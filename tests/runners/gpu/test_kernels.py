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
from causeway.runners.gpu.tensors import AttentionLayer, NormWeights, Router
from causeway.runners.states import StateUse
from causeway.runners.torch.attention import Scoring
from causeway.runners.torch.layout import StagedLayout
from causeway.runners.torch.recurrence import Convolution, DeltaRule
from causeway.runners.torch.slots import Slots
from causeway.runners.torch.transfer import Upload

DEVICE = torch.device(DEVICE)
TRITON = triton_operations(has_fast_dot(DEVICE))
TOLERANCE = {torch.float32: 1e-4, torch.float16: 6e-3, torch.bfloat16: 5e-2}
# The interpreter's bf16 arithmetic is wrong.
has_bf16 = HAS_GPU and has_fast_dot(DEVICE)
dtypes = st.sampled_from([torch.float32, torch.float16, *[torch.bfloat16] * has_bf16])
few = settings(max_examples=6 if HAS_GPU else 25)  # on a GPU, each example compiles a kernel
pytestmark = pytest.mark.slow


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


@pytest.mark.parametrize("kind", ["SILU", "GELU", "GELU_TANH", "RELU", "CLAMPED_SWIGLU"])
@pytest.mark.parametrize(("gated", "dtype"), [(True, torch.float32), (False, torch.float16)])
def test_activate(kind, gated, dtype):
    x = random(3, 2100, dtype=dtype) * 4
    assert_close(TRITON.activate(x, kind, gated), REFERENCE.activate(x, kind, gated), dtype)


@few
@given(st.sampled_from([0, 30, 90]), st.sampled_from([0, 1, 90]), dtypes)
def test_elementwise(norm_width, gate_width, dtype):
    x = random(3, 106, dtype=dtype)[:, 16:]
    norm = NormWeights(random(norm_width), None, 1e-2) if norm_width else None
    gate = random(3, gate_width + 1, dtype=dtype)[:, 1:] if gate_width else None
    found, expected = (
        run.elementwise(x, norm, gate, "SIGMOID", 0.7, dtype) for run in (TRITON, REFERENCE)
    )
    assert_close(found, expected, dtype)


heads = st.sampled_from([(1, 1), (4, 4), (6, 2), (14, 2), (20, 1)])
sizes = st.sampled_from([22, 64, 80, 128, 256, 512])


@few
@given(heads, sizes, st.sampled_from([0, 12, None]), st.booleans(), st.booleans(), dtypes)
def test_rope_and_store(heads, size, rotary, normalises, stores, dtype):
    queries, keys = heads
    qkv = random(3, (queries + 2 * keys * stores) * size, dtype=dtype)
    rotation = None if rotary == 0 else random(3, 2, size)
    if rotary:
        rotation[:, 0, rotary:], rotation[:, 1, rotary:] = 1, 0
    norms = [NormWeights(random(size) + n, None, 1e-2) if normalises else None for n in range(3)]
    places = torch.tensor([70, 0, 33], device=DEVICE)
    results = []
    for run in (TRITON, REFERENCE):
        cache = (qkv.new_ones(96, keys, size) for _ in "kv")
        layer = AttentionLayer(
            queries, *cache, *norms[:2], rotary or None, value_norm=norms[2], stores=stores
        )
        results.append((run.rope_and_store(qkv, layer, rotation, places), layer.keys, layer.values))
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, dtype)


def layout_for(pieces, tile_tokens, states=()):
    """Each piece is a sequence's cached and new tokens. Its blocks are scattered."""
    free = torch.randperm(40, generator=torch.Generator().manual_seed(0)).tolist()
    slots, chunks = Slots(len(pieces), 320, DEVICE), []
    for slot, (start, count) in enumerate(pieces):
        blocks = [free.pop() for _ in range(blocks_for(start + count))]
        slots.open(slot, SequenceParams(1, 1), [0] * start, blocks)
        chunks.append(Chunk(slot, start, (0,) * count, tuple(blocks[start // BLOCK :]), (Query(),)))
    staged = StagedLayout(slots, chunks, upload := Upload(), tile_tokens, states)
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
    st.booleans(),
    st.sampled_from([1, 24]),
    dtypes,
)
def test_attention(pieces, heads, size, window, cap, has_sinks, programs, dtype):
    queries, key_heads = heads
    layouts = [
        layout_for(pieces, run.tile_tokens(queries // key_heads, size))
        for run in (TRITON, REFERENCE)
    ]
    keys = random(40 * BLOCK, key_heads, size, dtype=dtype)
    values = keys.flip(0).contiguous()
    stale = torch.ones(len(keys), dtype=torch.bool, device=DEVICE)
    stale[layout_for([(0, start + count) for start, count in pieces], None).places] = False
    keys[stale] = values[stale] = torch.nan
    query = random(len(layouts[0].tokens), queries, size, dtype=dtype)
    scoring = Scoring(size**-0.5, window, cap, random(queries) if has_sinks else None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention_kernels, "_PROGRAMS", programs)  # whole, or split
        patch.setattr(attention_kernels, "_SPLIT_KEYS", 128 if window == 0 and cap else 2048)
        found, expected = (
            run.attention(query, keys, values, layout, scoring)
            for run, layout in zip((TRITON, REFERENCE), layouts, strict=True)
        )
    assert_close(found, expected, dtype)


def assert_same_walk(operation, state_shape, width, dtype):
    """A new sequence, a decode, a chunk with drafts and a chunk that leaves a snapshot."""
    pieces = [(0, 2), (40, 1), (7, 5), (20, 19)]
    uses = [(0, 0, 2, 4, -1), (1, 40, 41, 4, -1), (2, 7, 8, 4, -1), (3, 20, 39, 5, 32)]
    layout = layout_for(pieces, None, [StateUse(*use) for use in uses])
    x, results = random(27, width, dtype=dtype), []
    for run in (TRITON, REFERENCE):
        states = random(6, *state_shape)
        results.append((operation(run, x, states, layout), states))
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, dtype)


@few
@given(st.sampled_from([2, 3, 4]), st.sampled_from([90, 256]), st.booleans(), dtypes)
def test_convolve(taps, width, has_bias, dtype):
    bias, activation = (random(width), "NONE") if has_bias else (None, "SILU")
    layer = Convolution(random(taps, width), bias, activation)
    assert_same_walk(
        lambda run, x, *rest: run.convolve(x, layer, *rest), (taps - 1, width), width, dtype
    )


@pytest.mark.parametrize("kind", ["gated", "by key", "mamba"])
def test_delta_rule(kind):
    rates = [-random(4).abs(), random(1, 4)[0]] if kind == "gated" else []
    layer = DeltaRule(2, kind != "mamba", *rates)
    gates = -random(27, 4 + 4 * (22 if kind == "by key" else 1)).abs() / 4
    assert_same_walk(
        lambda run, x, *rest: run.delta_rule(x, gates, layer, *rest),
        (4, 22, 18),
        2 * 2 * 22 + 4 * 18,
        torch.float32,
    )


@few
@given(st.sampled_from([5, 35]), st.integers(1, 4), st.booleans(), st.booleans())
def test_route(count, chosen, normalised, sigmoid):
    router = Router(chosen, normalised, sigmoid, random(count) * sigmoid, random(1, count)[0])
    scores = random(7, count)
    for found, expected in zip(
        TRITON.route(scores, router), REFERENCE.route(scores, router), strict=True
    ):
        assert_close(found, expected, torch.float32)


@settings(few, max_examples=8)
@given(st.sampled_from([1, 9, 50]), st.sampled_from([None, "INT8", "INT4"]), st.booleans(), dtypes)
def test_experts(rows, kind, is_by_pair, dtype):
    chosen = random(rows, 3).topk(2)[1].int()
    weights = random(3 * 70, 90) / 10
    matrix = quantized(weights, kind) if kind else weights.to(dtype)
    x, bias = random(rows * (1 + is_by_pair), 90, dtype=dtype), random(3 * 70, dtype=dtype)
    found, expected = (
        run.combine(
            run.grouped_linear(x, run.list_pairs(chosen, 3), 2 * rows, matrix, bias),
            random(rows, 2),
        )
        for run in (TRITON, REFERENCE)
    )
    assert_close(found, expected, dtype)


def quantized(weights, kind):
    matrix = Quantized.empty(*weights.shape, kind, DEVICE)
    matrix.fill(0, weights[:5])
    matrix.fill(5, weights[5:])
    return matrix


@few
@given(
    st.sampled_from([1, 2, 3, 9, 70]),
    st.sampled_from([(37, 90), (10, 1100), (130, 128)]),
    st.sampled_from(["INT8", "INT4"]),
    st.booleans(),
    st.booleans(),
    dtypes,
)
def test_quantized_linear(rows, shape, kind, has_bias, fast_dot, dtype):
    weight = quantized(random(*shape) / shape[1] ** 0.5, kind)
    x = random(rows, shape[1], dtype=dtype)
    bias = random(shape[0], dtype=dtype) if has_bias else None
    found = triton_operations(fast_dot).quantized_linear(x, weight, bias)
    assert_close(found, REFERENCE.quantized_linear(x, weight, bias), dtype)


@pytest.mark.parametrize(("kind", "most_error"), [("INT8", 0.006), ("INT4", 0.08)])
def test_quantised_weights_are_near_their_originals(kind, most_error):
    weights = random(45, 150) * 0.02
    weights[7] = 0
    weights[9, 3] = torch.nan
    found = quantized(weights, kind).rows(slice(None))
    assert not found[7].any()
    assert found[9, 3].isnan()
    assert (found - weights)[10:].std() < most_error * 0.02
