"""Sliding layers, which keep only their window."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from causeway import LLM
from causeway.engine.engine import Engine
from causeway.runners.base import blocks_spanned
from tests.support import ids, oracle
from tests.support.cases import build_case
from tests.support.gpu import use_gpu_runner
from tests.support.paged import A, B, C, PagedRunner, add, assert_right, cached_of, drain

requests = st.tuples(st.integers(0, 200), st.integers(1, 90), st.integers(1, 70), st.integers(0, 3))
pytestmark = pytest.mark.slow


@given(
    st.lists(requests, min_size=1, max_size=8),
    st.integers(1, 70),
    st.integers(0, 6),
    st.integers(1, 100),
    st.sampled_from([{}, {"step_overhead_rows": 1000}, {"overlaps": True}]),
)
def test_no_load_loses_a_key_inside_a_window(load, window, spare_pages, step_tokens, traits):
    pages = blocks_spanned(window) + 1 + spare_pages
    engine = Engine(PagedRunner(24, step_tokens, window=window, window_pages=pages, **traits))
    sequences = []
    for shared, own, new_tokens, pause in load:
        sequences.append(add(engine, [1] * shared + [own % 9] * own, new_tokens))
        for _ in range(pause):
            engine.step()
    drain(engine)
    for sequence in sequences:
        assert_right(sequence)


def test_a_prefix_is_reused_while_its_last_window_is_kept():
    engine = Engine(PagedRunner(window=20, window_pages=4))
    long = A + B + C + A + B + C
    assert [cached_of(engine, prompt) for prompt in (long, long + A, A)] == [0, 6, 0]


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize("case", ["mistral", "gemma3", "gemma4", "gpt-oss"])
def test_a_long_text_needs_only_a_window_of_its_sliding_layers(case, device, tmp_path, monkeypatch):
    if device == "gpu":
        use_gpu_runner(monkeypatch, "torch")
    model = oracle.load(build_case(tmp_path, case))
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace(": 640", ": 1600"))
    llm = LLM(tmp_path, dtype="float32", draft_model="self")
    assert llm._service.capacity.window == 45
    assert llm._service.capacity.window_pages < llm._service.capacity.blocks
    prompts = [oracle.random_tokens(length, length) for length in (900, 50, 300)]
    oracle.assert_matches(llm, model, prompts, 3)
    greedy = {"max_new_tokens": 3, "temperature": 0, "eos_token_id": []}
    warm = llm.generate(prompts[0] + [5] * 9, **greedy)
    assert warm.cached_length == 896
    assert ids(warm) == oracle.greedy(model, prompts[0] + [5] * 9, 3)
