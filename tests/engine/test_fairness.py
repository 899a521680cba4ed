"""No request holds up the others: for slots, for a step's tokens or for blocks."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from causeway.engine.engine import Engine
from causeway.runners.base import BLOCK
from tests.support.paged import A, B, C, PagedRunner, add, assert_right, cached_of, drain


def steps_to_first_token(engine, sequence):
    for steps in range(1, 1000):
        engine.step()
        if sequence.generated:
            return steps


def assert_a_small_request_passes(engine, others, within):
    small = add(engine, [2] * 4, 4)
    assert steps_to_first_token(engine, small) <= within
    drain(engine)
    for sequence in (*others, small):
        assert_right(sequence)


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("blocks", [64, 6], ids=["slots", "blocks"])
def test_many_samples_make_way_for_a_newcomer(blocks, overlaps):
    engine = Engine(PagedRunner(blocks, overlaps=overlaps))
    prompt, count = ([1] * 3, 20) if blocks == 64 else ([1] * (BLOCK + 3), 5)
    samples = [add(engine, prompt, 25, group="large") for _ in range(count)]
    for _ in range(3):
        engine.step()
    assert_a_small_request_passes(engine, samples, within=1 + overlaps)


def test_freed_slots_go_to_the_request_that_has_the_fewest():
    engine = Engine(PagedRunner())
    for group in ("first", "second"):
        for _ in range(20):
            add(engine, [1], 3, group=group)
    engine.step()
    assert sorted(s.group for s in engine.scheduler.running) == ["first"] * 3 + ["second"] * 3


def test_a_short_prompt_overtakes_a_long_one():
    engine = Engine(PagedRunner(step_tokens=100))
    long = add(engine, [1] * 1500, 1)
    engine.step()
    assert steps_to_first_token(engine, add(engine, [2] * 120, 1)) == 3
    assert engine.runner.steps[1:] == [[50, 50], [50, 50], [20, 80]]
    drain(engine)
    assert_right(long)


def test_a_long_prompt_is_short_if_most_of_it_is_cached():
    engine = Engine(PagedRunner(blocks=128, step_tokens=100))
    cached_of(engine, A * 40)
    add(engine, [1] * 1000, 1)
    engine.step()
    assert steps_to_first_token(engine, add(engine, [*A * 40, 2], 1)) == 1


def test_short_prompts_cannot_starve_a_long_one():
    engine = Engine(PagedRunner(step_tokens=100))
    long = add(engine, [1] * 1000, 1)
    for token in range(20):
        for _ in range(3):
            add(engine, [token] * 30, 1)
        engine.step()
    assert long.generated == 1


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_small_request_overtakes_those_that_wait_for_blocks(overlaps):
    engine = Engine(PagedRunner(blocks=10, overlaps=overlaps))
    large = [add(engine, [token] * 6 * BLOCK, 60) for token in (3, 4, 5)]
    engine.step()
    assert_a_small_request_passes(engine, large, within=1 + overlaps)


@pytest.mark.parametrize("new_tokens", [20, 40], ids=["steady", "preempted"])
def test_small_requests_cannot_starve_one_that_waits_for_blocks(new_tokens):
    engine = Engine(PagedRunner(blocks=8))
    add(engine, [3] * 4 * BLOCK, 30)
    large = add(engine, [4] * (8 * BLOCK - 1), 1)
    for _ in range(30 + 2 * new_tokens):
        add(engine, [2] * 4, new_tokens)
        engine.step()
    assert_right(large)


def test_samples_of_a_long_prompt_compute_it_once():
    engine = Engine(PagedRunner(step_tokens=100))
    for _ in range(4):
        add(engine, [1] * (20 * BLOCK + 1), 1, group="one")
    drain(engine)
    assert sum(map(sum, engine.runner.steps)) == 20 * BLOCK + 4


@given(
    st.lists(
        st.tuples(st.integers(1, 150), st.integers(1, 9), st.integers(1, 40), st.integers(0, 4)),
        min_size=1,
        max_size=6,
    ),
    st.integers(6, 20),
    st.integers(1, 80),
    st.sampled_from([{}, {"step_overhead_rows": 1000}, {"overlaps": True}, {"idle_blocks": 1}]),
)
def test_any_mix_of_requests_finishes_with_the_right_replies(load, blocks, step_tokens, traits):
    engine, sequences = Engine(PagedRunner(blocks, step_tokens, **traits)), []
    for group, (length, samples, new_tokens, pause) in enumerate(load, 1):
        prompt = [length % 2] * length
        sequences += [add(engine, prompt, new_tokens, group=group) for _ in range(samples)]
        for _ in range(pause):
            engine.step()
    drain(engine)
    for sequence in sequences:
        assert_right(sequence)
    assert all(sum(step) <= step_tokens for step in engine.runner.steps)


def test_a_batch_that_is_too_large_for_the_runner_shrinks():
    engine, failures = Engine(runner := PagedRunner()), []
    launch = runner.launch

    def cramped(chunks):
        if len(chunks) > 3:
            failures.append(len(chunks))
            raise MemoryError
        return launch(chunks)

    runner.launch = cramped
    sequences = [add(engine, [token], 50) for token in range(6)]
    drain(engine)
    assert failures == [6]
    for sequence in sequences:
        assert_right(sequence)


def test_the_prefix_cache_keeps_no_more_than_its_limit():
    engine = Engine(PagedRunner(idle_blocks=2))
    assert [cached_of(engine, prompt) for prompt in (A, B, C, B, A)] == [0, 0, 0, 1, 0]
    for token in range(10, 40):
        cached_of(engine, [token] * BLOCK)
    assert len({block for block, _ in engine.runner.memory}) <= 4


def test_samples_are_not_preempted_for_a_request_that_would_still_not_fit():
    engine = Engine(PagedRunner(blocks=16))
    samples = [add(engine, [1] * (8 * BLOCK + 1), 20, group="samples") for _ in range(6)]
    engine.step()
    large = add(engine, [2] * 12 * BLOCK, 1)
    drain(engine)
    assert (len(engine.runner.steps), engine.scheduler.preemptions) == (21, 0)
    for sequence in (*samples, large):
        assert_right(sequence)
