"""The boundary between Python and C++."""

import numpy as np
import pytest

from causeway import LLM, LoadError
from causeway.runners.base import BLOCK, Chunk, Query, SequenceParams
from causeway.runners.cpu.kernels import load_kernels
from causeway.runners.cpu.packing import PANEL


def test_python_and_the_kernels_agree_on_sizes(isa):
    name, kernels = load_kernels()
    assert (name, kernels.BLOCK, kernels.PANEL) == (isa, BLOCK, PANEL)


def test_an_instruction_set_that_the_cpu_lacks_is_refused(tiny_folder, monkeypatch):
    monkeypatch.setenv("CAUSEWAY_ISA", "mmx")
    with pytest.raises(LoadError, match=r"CAUSEWAY_ISA must be .*portable.*'mmx'"):
        LLM(tiny_folder)


@pytest.mark.parametrize(
    "chunk",
    [
        Chunk(0, 0, (), (0,), ()),
        Chunk(0, 0, (10**6,), (0,), ()),
        Chunk(0, 0, (-1,), (0,), ()),
        Chunk(0, -1, (5,), (0,), ()),
        Chunk(0, 1, (5,), (0,), ()),
        Chunk(0, 0, (5,) * (BLOCK + 1), (0,), ()),
        Chunk(0, 0, (5,), (10**6,), ()),
        Chunk(0, 0, (5,), (0,), (Query(),) * 2),
        Chunk(0, 0, (5,), (0,), (Query(10**6),)),
        Chunk(0, 0, (5,), (0,), (Query(biases=((10**6, 1.0),)),)),
    ],
)
def test_a_step_out_of_bounds_raises(tiny_folder, chunk):
    runner = LLM(tiny_folder)._service.runner
    runner.open(0, SequenceParams(1, 1), (), ())
    with pytest.raises((ValueError, IndexError)):
        runner.launch([chunk])


def packed(kernels, weights, layout, source):
    formats = kernels.Format[layout], kernels.Format[source]
    matrix = kernels.Matrix(*weights.shape, *formats, kernels.Rounding())
    matrix.fill(kernels.Pool(2), 0, weights)
    return matrix


def read_back(kernels, matrix, shape):
    rows = np.empty(shape, np.float32)
    matrix.copy_rows(kernels.Pool(2), np.arange(shape[0]), rows)
    return rows


def test_every_f16_value_is_widened_exactly(isa):
    kernels = load_kernels()[1]
    weights = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(64, -1)
    matrix = packed(kernels, weights, "F16", "F16")
    rows = read_back(kernels, matrix, weights.shape)
    np.testing.assert_array_equal(rows, weights.astype(np.float32))


def test_every_bf16_pattern_survives_12_bits(isa):
    kernels = load_kernels()[1]
    patterns = np.random.default_rng(0).permutation(2**16).astype(np.uint16)
    for weights in (patterns.reshape(64, -1), np.sort(patterns).reshape(-1, 128)):
        matrix = packed(kernels, weights, "COMPACT", "BF16")
        rows = read_back(kernels, matrix, weights.shape).view(np.uint32)
        np.testing.assert_array_equal(rows, weights.astype(np.uint32) << 16)
    assert matrix.exceptions == 0  # sorted, a panel has just 16 high bytes


@pytest.mark.parametrize(("layout", "most_error"), [("INT8", 0.005), ("INT4", 0.08)])
def test_quantised_weights_are_near_their_originals(isa, layout, most_error):
    kernels = load_kernels()[1]
    weights = np.random.default_rng(0).normal(0, 0.02, (45, 150)).astype(np.float32)
    weights[7], weights[9, 3] = 0, np.nan
    matrix = packed(kernels, weights, layout, "F32")
    rows = read_back(kernels, matrix, weights.shape)
    assert not rows[7].any()
    assert np.isnan(rows[9, 3])
    assert (rows - weights)[10:].std() < most_error * 0.02


@pytest.mark.parametrize("layout", ["F32", "BF16", "COMPACT", "INT8", "INT4"])
def test_each_number_of_rows_gives_the_same_product(isa, layout):
    """The row count picks the kernel. Outliers take the 12-bit layout's path for rare weights."""
    kernels = load_kernels()[1]
    generator = np.random.default_rng(0)
    tailed = generator.laplace(0, 2, (2 * PANEL, 300)) ** 3 / 1000
    weights, source = tailed.astype(np.float32), "F32"
    if layout != "F32":
        weights, source = (weights.view(np.uint32) >> 16).astype(np.uint16), "BF16"
    matrix = packed(kernels, weights, layout, source)
    assert bool(matrix.exceptions) == (layout == "COMPACT")
    x = generator.normal(size=(26, 300)).astype(np.float32)
    operators = kernels.Operators(kernels.Pool(2), False)
    products = [np.empty((rows, len(weights)), np.float32) for rows in range(1, len(x) + 1)]
    for y in reversed(products):
        operators.multiply(matrix, x[: len(y)], y)
        np.testing.assert_array_equal(y, products[-1][: len(y)])
    expected = x @ read_back(kernels, matrix, weights.shape).T
    assert np.abs(products[-1] - expected).max() < 0.05 * expected.std()
