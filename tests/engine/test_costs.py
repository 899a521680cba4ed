"""What a row is worth follows the steps that were timed."""

import pytest

from causeway.engine.costs import StepCosts


def test_an_unmeasured_row_costs_its_share_of_a_step():
    assert StepCosts(overhead_rows=9).min_chance(sequences=1, rows=1) == pytest.approx(0.2)


def test_a_row_that_is_measured_to_be_cheap_needs_less_chance_than_a_dear_one():
    costs = StepCosts(overhead_rows=9)
    for rows, seconds in {1: 0.1, 2: 0.1, 3: 0.13}.items():
        costs.record(rows, seconds)
    assert costs.min_chance(1, 1) < 0.2 < costs.min_chance(1, 2)


def test_one_slow_step_is_outvoted_and_an_old_timing_is_forgotten():
    costs = StepCosts(overhead_rows=9)
    for seconds in (0.1, 5.0, 0.1):
        costs.record(1, seconds)
    costs.record(2, 5.0)
    assert (costs.of(1), costs.of(2)) == (0.1, 5.0)
    for _ in range(400):
        costs.record(1, 0.1)
    assert costs.of(2) == pytest.approx(0.11)
