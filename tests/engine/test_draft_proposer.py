"""What the draft proposer offers, given a draft model whose every answer is scripted."""

import math
from types import SimpleNamespace

import pytest

from causeway.engine.costs import StepCosts
from causeway.engine.proposers.base import DraftBudget
from causeway.engine.proposers.draft import DraftModel
from causeway.engine.proposers.draft_slots import MOST_DRAFTS
from causeway.engine.sequence import Sequence
from causeway.runners.base import Capacity, Draft, FinishedStep, SequenceParams, TokenOutput
from tests.support.paged import Quiet

CAPACITY = Capacity(1000, 4096, 128, step_overhead_rows=1000)


class Counting:
    """A draft model that always expects the next number, and is sure of it."""

    capacity = CAPACITY

    def __init__(self):
        self.steps = []

    def open(self, *_):
        pass

    def launch(self, chunks):
        self.steps += [chunk.tokens for chunk in chunks]
        last = [token for c in chunks for token in c.tokens[len(c.tokens) - len(c.queries) :]]
        return FinishedStep([TokenOutput(token + 1, math.log(0.95)) for token in last])


@pytest.fixture
def drafter(untimed):
    runner = Counting()
    draft = Draft(lambda: runner, relative_cost=0.01, shares_cache=True)
    proposer = DraftModel(SimpleNamespace(draft=draft, capacity=CAPACITY))

    def propose(sequence):
        budget = DraftBudget([sequence], StepCosts(1000), lambda _, count: count)
        return dict(proposer.propose(budget)).get(sequence)

    propose.steps = runner.steps
    return propose


def decoding(tokens, **params):
    sequence = Sequence(tokens[:1], SequenceParams(1, 4000, **params), Quiet())
    sequence.blocks, sequence.is_open = list(range(128)), True
    return extended(sequence, tokens[1:])


def extended(sequence, tokens):
    sequence.tokens += tokens
    sequence.computed = len(sequence.tokens) - 1
    return sequence


def test_chances_multiply_along_a_draft_of_bounded_length(drafter):
    proposal = drafter(decoding([1, 2]))
    assert proposal.tokens == list(range(3, 3 + MOST_DRAFTS))
    assert proposal.chances == pytest.approx([0.98**n for n in range(1, MOST_DRAFTS + 1)])


def test_nothing_is_drafted_past_an_end_token(drafter):
    assert drafter(decoding([1, 2], end_tokens={4})).tokens == [3, 4]


def test_only_the_first_wrong_token_counts_against_the_draft(drafter):
    drafter(sequence := decoding([1, 2]))
    proposal = drafter(extended(sequence, [3, 50, 60, 70]))
    assert proposal.chances[0] == pytest.approx((1 + 4 * 0.98) / (2 + 4))


def test_a_draft_that_was_given_up_is_tried_again(drafter):
    sequence = decoding([1, 2])
    chances = []
    for token in range(998, 898, -1):
        chances.append(drafter(extended(sequence, [token])).chances[0])
    for _ in range(1000):
        drafter(decoding([1]))  # steps with nothing to draft for
    assert chances[-1] < 0.1
    assert drafter(decoding([1, 2])).chances[0] > 0.8


def test_a_text_that_repeats_is_left_to_prompt_lookup(drafter):
    passage = list(range(100, 200, 5))
    sequence = decoding(passage * 2)
    for token in passage * 2:
        proposal = drafter(extended(sequence, [token]))
    assert proposal is None


def test_prompt_lookup_guesses_for_the_draft_until_it_is_wrong(drafter):
    passage = list(range(9, 15))
    drafter(sequence := decoding([*passage, 80, 81, 82, 99, *passage[:4]]))
    drafter.steps.clear()
    proposal = drafter(extended(sequence, passage[4:]))
    assert proposal.tokens == list(range(15, 15 + MOST_DRAFTS))
    assert drafter.steps[0][:3] == (14, 80, 81)
    assert drafter.steps[1:] == [(token,) for token in range(15, 14 + MOST_DRAFTS)]
