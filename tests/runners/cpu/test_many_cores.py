"""How a step would spread over many cores, by counting: any machine can start 64 threads."""

import numpy as np
import pytest

from causeway import LLM
from causeway.runners.base import BLOCK, Chunk, Query, SequenceParams, blocks_for
from causeway.runners.cpu.kernels import load_kernels
from tests.support import oracle

THREADS = [1, 2, 8, 64]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One layer, as wide as the narrowest model that is worth many cores."""
    return oracle.build(
        tmp_path_factory.mktemp("wide"),
        "llama",
        "bfloat16",
        hidden_size=2048,
        intermediate_size=2048,
        num_hidden_layers=1,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=64,
        vocab_size=2048,
        max_position_embeddings=2**17,
    )


def step(folder, threads, context, tokens):
    """The tasks in each of a step's jobs, the scratch memory that it took, and its answer."""
    runner = LLM(folder, threads=threads, kv_cache_memory="300MB")._service.runner
    blocks = range(blocks_for(context + tokens))
    runner.open(0, SequenceParams(1, 1, alternatives=0), [5] * context, blocks)
    chunk = Chunk(0, context, tuple(range(tokens)), tuple(blocks[context // BLOCK :]), (Query(7),))
    runner._pool.task_counts = []
    before = load_kernels()[1].scratch_grown()
    (output,) = runner.launch([chunk]).collect()
    return np.array(runner._pool.task_counts), load_kernels()[1].scratch_grown() - before, output


@pytest.mark.parametrize("threads", THREADS)
@pytest.mark.parametrize(("context", "tokens"), [(2048, 1), (2048, 4), (0, 512)])
def test_every_product_and_attention_has_a_task_for_each_thread(folder, threads, context, tokens):
    counts, *_ = step(folder, threads, context, tokens)
    # The layer's four products, its attention and the head. The other jobs go by rows of 8.
    assert sorted(counts)[-6] >= threads
    assert all(count >= threads or count <= max(1, tokens // 8, 4) for count in counts)


def test_scratch_memory_grows_only_by_a_few_rows_a_thread(folder):
    (_, one, alone), (_, many, shared) = (step(folder, n, 40_000, 48) for n in (1, 64))
    assert many - one < 2 * 1200 * 24 * 80 * 4 + 64 * 2**16  # a wave of partial results, twice over
    assert shared == alone
