"""A batch job reuses a cached prefix to the very token."""

from hypothesis import given
from hypothesis import strategies as st

from causeway.engine.engine import Engine
from causeway.engine.sequence import Ending
from causeway.runners.base import BLOCK
from tests.support.paged import POISON, A, B, PagedRunner, add, assert_right, drain


def reused(engine, prompt, is_of_job=True, **params):
    sequence = add(engine, prompt, 1, is_of_job=is_of_job, **params)
    drain(engine)
    assert_right(sequence)
    return sequence.cached


def test_a_row_starts_where_it_parts_from_the_most_alike_row():
    engine = Engine(PagedRunner())
    assert reused(engine, [*A, 1, 1, 1, 7]) == 0
    assert reused(engine, [*A, 1, 2, 2, 2, 2, 7]) == BLOCK + 1
    assert reused(engine, [*A, 1, 2, 2, 8, 8]) == BLOCK + 3
    assert reused(engine, [*A[:9], 8, 8]) == 9
    assert reused(engine, [*A, 1, 1, 1, 7]) == BLOCK + 3  # the last token's logits are wanted
    assert reused(engine, [*B, 1, 1, 1, 7]) == 0


def test_a_client_or_another_salt_or_adapter_learns_nothing_of_single_tokens():
    engine, prompt = Engine(PagedRunner()), [5, 6, 7, 8]
    reused(engine, prompt, is_of_job=False)
    assert reused(engine, prompt) == 0
    assert reused(engine, prompt, is_of_job=False) == 0
    assert reused(engine, prompt, cache_salt="other") == 0
    assert reused(engine, prompt, adapter=1) == 0
    assert reused(engine, prompt) == 3


ROW = st.tuples(
    st.integers(0, 70),  # tokens that all rows start with
    st.lists(st.sampled_from([0, 1, 2, 0, 1, 2, POISON]), min_size=1, max_size=5),
    st.integers(1, 40),  # new tokens
    st.integers(0, 45),  # steps until the next row
    st.booleans(),  # whether it is cancelled then
)


@given(st.lists(ROW, max_size=12), st.integers(4, 12), st.integers(8, 99))
def test_rows_are_right_through_evictions_failures_and_cancellations(rows, blocks, step_tokens):
    engine, sequences = Engine(PagedRunner(blocks, step_tokens)), []
    for common, own, new_tokens, steps, is_cancelled in rows:
        sequences.append(add(engine, [3] * common + own, new_tokens, is_of_job=True))
        for _ in range(steps):
            engine.step()
        if is_cancelled:
            engine.end(sequences[-1], Ending.CANCELLED)
    drain(engine)
    for sequence in sequences:
        if sequence.ending is not Ending.CANCELLED and POISON not in sequence.tokens:
            assert_right(sequence)
