"""Scheduling and paging, over a runner that checks what the cache holds."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from causeway.engine.engine import Engine
from causeway.engine.proposers.base import Proposal
from causeway.engine.sequence import Ending
from causeway.runners.base import BLOCK
from tests.support.paged import POISON, A, B, C, PagedRunner, add, assert_right, cached_of, drain

requests = st.tuples(st.integers(0, 80), st.integers(1, 20), st.integers(1, 28), st.integers(0, 3))


@given(
    st.lists(requests, min_size=1, max_size=10),
    st.integers(4, 9),
    st.integers(1, 100),
    st.sampled_from([{}, {"step_overhead_rows": 1000}, {"overlaps": True}]),
)
def test_any_load_gives_each_sequence_its_own_reply(load, blocks, step_tokens, traits):
    engine, sequences = Engine(PagedRunner(blocks, step_tokens, **traits)), []
    for shared, own, new_tokens, pause in load:
        sequences.append(add(engine, [1] * shared + [own] * own, new_tokens, end_tokens={own}))
        for _ in range(pause):
            engine.step()
    drain(engine)
    for sequence in sequences:
        assert_right(sequence)
    assert all(sum(step) <= step_tokens for step in engine.runner.steps)


def test_draft_tokens_count_against_the_token_budget(untimed):
    engine = Engine(PagedRunner(step_tokens=20, step_overhead_rows=1000))
    repeating = add(engine, [0, 1, 2, 0, 0, 1, 1, 2, 2, 1, 0, 2, 0], 60)
    for _ in range(10):
        engine.step()
    assert max(step[0] for step in engine.runner.steps[1:]) > 1  # it does speculate
    add(engine, [2] * 100, 1)
    drain(engine)
    assert max(map(sum, engine.runner.steps)) == 20
    assert_right(repeating)


def test_a_long_prompt_does_not_stall_a_decode():
    engine = Engine(PagedRunner(step_tokens=100))
    add(engine, [1], 10)
    engine.step()
    add(engine, [2] * 250, 1)
    drain(engine)
    assert engine.runner.steps[1:4] == [[1, 99], [1, 99], [1, 52]]


def test_samples_of_one_prompt_share_its_blocks():
    engine = Engine(PagedRunner())
    samples = [add(engine, [1] * (3 * BLOCK + 2), 1) for _ in range(4)]
    drain(engine)
    assert engine.runner.steps == [[3 * BLOCK + 2, 2, 2, 2]]
    for sample in samples:
        assert_right(sample)


def test_a_block_is_reused_only_after_the_same_prefix():
    engine = Engine(PagedRunner())
    assert [cached_of(engine, prompt) for prompt in (A + B, C, C + B)] == [0, 0, 1]


def test_the_block_that_was_used_longest_ago_is_evicted_first():
    engine = Engine(PagedRunner(blocks=3))
    assert [cached_of(engine, prompt) for prompt in (A, B, A, C, A, B)] == [0, 0, 1, 0, 1, 0]


def test_a_texts_end_is_evicted_before_its_start():
    engine = Engine(PagedRunner(blocks=3))
    assert [cached_of(engine, prompt) for prompt in (A + B, C, A + B)] == [0, 0, 1]


def test_shared_blocks_need_no_room_of_their_own():
    engine = Engine(PagedRunner(blocks=5))
    for _ in range(2):
        add(engine, [*A, *B, *C, 0], 1)
    engine.step()
    assert len(engine.runner.steps[0]) == 2


def test_a_preempted_sequence_goes_before_those_that_came_later():
    engine = Engine(PagedRunner(blocks=2))
    _, preempted, later = (add(engine, [token] * (BLOCK - 1), 5) for token in (3, 4, 5))
    while not engine.scheduler.preemptions:
        engine.step()
    assert list(engine.scheduler.waiting) == [preempted, later]


class Eager:
    def propose(self, budget):
        return [(sequence, Proposal([0] * 99, [1.0] * 99)) for sequence in budget.sequences]


def test_draft_tokens_share_the_budget_and_stop_short_of_the_replys_end():
    engine = Engine(PagedRunner(step_tokens=30))
    engine.scheduler.proposers = [Eager()]
    sequences = [add(engine, [1], new_tokens) for new_tokens in (50, 50, 4)]
    drain(engine)
    assert engine.runner.steps[0] == [10, 10, 4]
    for sequence in sequences:
        assert_right(sequence)


def test_the_next_step_is_launched_before_this_one_is_collected():
    engine = Engine(PagedRunner(overlaps=True))
    sequence = add(engine, [1], 5)
    engine.step()
    assert (len(engine.runner.steps), sequence.generated) == (2, 1)
    drain(engine)
    assert len(engine.runner.steps) == 5
    assert_right(sequence)


def test_adapters_share_no_prefix():
    engine = Engine(PagedRunner())
    sequences = [add(engine, [1] * 70, 1, adapter=adapter) for adapter in (0, 1, 1)]
    drain(engine)
    assert [sequence.cached for sequence in sequences] == [0, 0, 64]


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_failing_step_ends_only_its_cause(overlaps):
    engine = Engine(PagedRunner(overlaps=overlaps))
    early = add(engine, [4] * 40, 9)
    engine.step()
    culprit = add(engine, [1] * 40 + [POISON], 5)
    sharer = add(engine, [1] * 45, 5)  # counts on a block that the culprit never fills
    drain(engine)
    assert culprit.ending is Ending.ERROR
    assert "poisoned" in str(culprit.error)
    assert_right(early)
    assert_right(sharer)


def test_a_failing_listener_ends_only_its_sequence():
    engine = Engine(PagedRunner())
    broken, sound = add(engine, [1], 5), add(engine, [2], 5)
    broken.listener.generated = lambda *_: 1 / 0
    drain(engine)
    assert broken.ending is Ending.ERROR
    assert_right(sound)


def test_cancelling_frees_blocks_at_once():
    engine = Engine(PagedRunner(blocks=4))
    running, waiting = add(engine, [1] * 100, 20), add(engine, [2] * 100, 20)
    engine.step()
    for sequence in (waiting, running, running):
        engine.end(sequence, Ending.CANCELLED)
    assert not engine.busy
    assert engine.scheduler.memory.free_blocks == 4
    assert running.listener.endings == waiting.listener.endings == 1


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_failing_request_leaves_the_prefix_cache_to_the_others(overlaps):
    engine = Engine(PagedRunner(overlaps=overlaps))
    assert cached_of(engine, A + B) == 0
    culprit = add(engine, [*A, *C, POISON], 5)
    drain(engine)
    assert culprit.ending is Ending.ERROR
    assert [cached_of(engine, prompt) for prompt in (A + B, A + C)] == [2, 1]


def test_a_token_budget_that_was_halved_grows_back():
    engine = Engine(PagedRunner(step_tokens=100))
    engine.scheduler.shrink(100)
    for new_tokens in (500, 1):
        add(engine, [new_tokens % 7] * 100, new_tokens)
        drain(engine)
    assert (engine.runner.steps[0], engine.runner.steps[-1]) == ([50], [100])


def test_with_many_sequences_running_only_certain_tokens_are_drafted(untimed):
    class Hopeful:
        def propose(self, budget):
            return [(sequence, Proposal([0], [0.9])) for sequence in budget.sequences]

    for count, rows in ((2, [2, 2]), (3, [1, 1, 1])):
        engine = Engine(PagedRunner(step_overhead_rows=1000, speculating_sequences=2))
        engine.scheduler.proposers = [Hopeful()]
        for _ in range(count):
            add(engine, [1], 5)
        engine.step()
        assert engine.runner.steps == [rows]
