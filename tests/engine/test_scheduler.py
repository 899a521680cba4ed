"""Scheduling and paging, over a runner that checks what the cache holds."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from causeway.engine.engine import Engine
from causeway.engine.proposers.base import Proposal
from causeway.engine.sequence import Ending, Sequence
from causeway.runners.base import BLOCK, PENDING, Capacity, FinishedStep, Pick, Rules

POISON = 99


def successor(tokens):
    return hash(tuple(tokens)) % 3


class FailedStep:
    def collect(self):
        raise RuntimeError("poisoned")


class PagedRunner:
    """Stores tokens where keys would go, and predicts from what it reads back."""

    draft = None

    def __init__(self, blocks=64, step_tokens=512, **traits):
        self.capacity = Capacity(100, blocks * BLOCK, blocks, step_tokens, 6, **traits)
        self.memory = {}
        self.tables = {}
        self.sampled = {}  # by slot and position
        self.steps = []

    def open(self, slot, rules, tokens, blocks):
        assert slot not in self.tables
        self.tables[slot] = list(blocks)

    def close(self, slot):
        self.tables.pop(slot, None)

    def launch(self, chunks):
        if any(POISON in chunk.tokens for chunk in chunks):
            return FailedStep() if self.capacity.overlaps else FailedStep().collect()
        self.steps.append([len(chunk.tokens) for chunk in chunks])
        for chunk in chunks:
            table = self.tables[chunk.slot]
            table[chunk.start // BLOCK :] = chunk.blocks
            for at, token in enumerate(chunk.tokens, chunk.start):
                known = self.sampled.get((chunk.slot, at)) if token == PENDING else token
                self.memory[table[at // BLOCK], at % BLOCK] = known
        asked = [(chunk.slot, length) for chunk in chunks for length, _ in chunk.asked()]
        self.sampled |= {place: successor(self._read(*place)) for place in asked}
        return FinishedStep([Pick(self.sampled[place]) for place in asked])

    def _read(self, slot, length):
        return [
            self.memory.get((self.tables[slot][at // BLOCK], at % BLOCK)) for at in range(length)
        ]


class Quiet:
    endings = 0

    def generated(self, pick, last):
        return False

    def ended(self, sequence):
        self.endings += 1


def add(engine, prompt, new_tokens, group=None, **rules):
    sequence = Sequence(prompt, Rules(len(prompt), new_tokens, **rules), Quiet(), group=group)
    engine.add(sequence)
    return sequence


def drain(engine):
    while engine.busy:
        engine.step()
    assert engine.scheduler.memory.free_blocks == engine.scheduler.memory.blocks
    assert not engine.runner.tables


def assert_right(sequence):
    tokens = sequence.tokens[: sequence.rules.prompt_length]
    for _ in range(sequence.rules.max_new_tokens):
        tokens.append(successor(tokens))
        if tokens[-1] in sequence.rules.end_tokens:
            break
    assert sequence.tokens == tokens
    assert sequence.listener.endings == 1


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


def cached_of(engine, prompt):
    sequence = add(engine, [*prompt, 0], 1)
    drain(engine)
    assert_right(sequence)
    return sequence.cached // BLOCK


A, B, C = ([token] * BLOCK for token in (3, 4, 5))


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
    def propose(self, offer):
        return [(sequence, Proposal([0] * 99, [1.0] * 99)) for sequence in offer.sequences]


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
    assert "poisoned" in culprit.error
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
