"""A draft model as a proposer: a smaller checkpoint, or the model's own weights in 4 bits.

The draft samples with the model's random numbers, so the two often pick the same token even at a
high temperature. It runs in rounds of a token for each sequence, while another round is likely to
yield tokens faster than the step as a whole does. Prompt lookup drafts for it in turn.
"""

import bisect
import logging
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from causeway.base.errors import DeviceLostError
from causeway.engine.costs import StepCosts
from causeway.engine.proposers.base import DraftBudget, Proposal
from causeway.engine.proposers.draft_slots import MOST_DRAFTS, DraftSlots
from causeway.engine.proposers.lookup import PromptLookup
from causeway.engine.sequence import Sequence
from causeway.runners.base import Runner, TokenOutput

logger = logging.getLogger("causeway")

_LOOKUP_ALONE = 0.85  # a looked-up token that is this likely needs no second opinion
_LOOKUP_FOR_DRAFT = 0.35  # one that is this likely earns a row in the draft's step


class Acceptance:
    """How often a draft token is accepted, by the probability that the draft gave it."""

    _EDGES = (0.1, 0.25, 0.5, 0.75, 0.9)
    _PRIOR = (0.4, 0.55, 0.7, 0.85, 0.92, 0.98, 0.8)  # the last is for all tokens together
    _PRIOR_TRIES = 4.0
    _DECAY = 0.995

    def __init__(self) -> None:
        self._hits = [0.0] * len(self._PRIOR)
        self._tries = [0.0] * len(self._PRIOR)

    def bucket(self, output: TokenOutput) -> int:
        return bisect.bisect(self._EDGES, math.exp(output.logprob))

    def rate(self, bucket: int = -1) -> float:
        prior_hits = self._PRIOR[bucket] * self._PRIOR_TRIES
        return (self._hits[bucket] + prior_hits) / (self._tries[bucket] + self._PRIOR_TRIES)

    def record(self, bucket: int, accepted: bool) -> None:
        for index in (bucket, -1):
            self._hits[index] += accepted
            self._tries[index] += 1

    def age(self) -> None:
        """Fade the old counts, so that a draft that was given up on is tried again."""
        self._hits = [hits * self._DECAY for hits in self._hits]
        self._tries = [tries * self._DECAY for tries in self._tries]


@dataclass
class _Drafted:
    """The tokens that were drafted to follow the first `length` of a sequence."""

    length: int
    proposal: Proposal = field(default_factory=lambda: Proposal([], []))
    buckets: list[int] = field(default_factory=list)

    @property
    def chance(self) -> float:
        return self.proposal.chances[-1] if self.proposal.chances else 1.0


class DraftModel:
    def __init__(self, model: Runner) -> None:
        self._draft = model.draft
        self._vocabulary = model.capacity.vocabulary
        self._costs = StepCosts(model.capacity.step_overhead_rows)  # of the draft's own steps
        self._acceptance = Acceptance()
        self._lookup = PromptLookup()
        self._slots: DraftSlots | None = None
        self._last: WeakKeyDictionary[Sequence, _Drafted] = WeakKeyDictionary()
        self._speedup = 1.0  # that drafting has lately been expected to give

    def propose(self, budget: DraftBudget) -> Iterable[tuple[Sequence, Proposal]]:
        if not self._draft or not budget.costs:
            return ()
        self._acceptance.age()
        sequences = [sequence for sequence in budget.sequences if sequence.can_speculate]
        count = len(budget.sequences)
        cost = self._round_cost(budget.costs, count, len(sequences))
        if len(sequences) * self._acceptance.rate() * budget.costs.of(count) <= count * cost:
            return ()
        try:
            if self._slots is None and (runner := self._draft.runner()):
                self._slots = DraftSlots(runner, self._draft.shares_cache)
            return self._propose(self._slots, sequences, budget) if self._slots else ()
        except DeviceLostError:
            raise
        except Exception:
            if self._draft.shares_cache and any(sequence.state for sequence in sequences):
                raise  # it may have left the model's own states half updated
            logger.exception("the draft model failed, and is not used again")
            self._draft = None
            return ()

    def _round_cost(self, costs: StepCosts, rows: int, sequences: int) -> float:
        """Return the cost of one draft step, plus that of verifying the tokens that it makes."""
        return self._step_cost(costs, sequences) + sequences * costs.of_one_more(rows)

    def _step_cost(self, costs: StepCosts, rows: int) -> float:
        assert self._draft is not None
        if self._costs.is_measured and costs.is_measured:
            return self._costs.of(rows)
        return costs.of(rows) * self._draft.relative_cost

    def _propose(
        self, slots: DraftSlots, sequences: list[Sequence], budget: DraftBudget
    ) -> list[tuple[Sequence, Proposal]]:
        costs = budget.costs
        assert costs is not None
        drafts = {}
        for sequence in sequences:
            self._learn(sequence)
            is_repeating = (
                len(self._lookup.repetition_in(sequence).propose(_LOOKUP_ALONE).tokens) > 1
            )
            if not is_repeating and slots.catch_up(sequence):
                drafts[sequence] = self._last[sequence] = _Drafted(len(sequence.tokens))

        count = rows = len(budget.sequences)
        plain_rate = rate = count / costs.of(count)  # of tokens, by time
        spent = 0.0
        while active := {s: one for s, one in drafts.items() if _can_go_on(s, one, budget)}:
            gain = sum(one.chance for one in active.values()) * self._acceptance.rate()
            cost = self._round_cost(costs, rows, len(active))
            if spent and gain <= cost * max(rate, self._speedup * plain_rate):
                break
            self._round(slots, active, budget)
            spent += self._step_cost(costs, len(active))
            chances = [chance for one in drafts.values() for chance in one.proposal.chances]
            rows = count + len(chances)
            rate = (count + sum(chances)) / (spent + costs.of(rows))
        if spent:
            self._speedup += (rate / plain_rate - self._speedup) / 10
        return [(sequence, one.proposal) for sequence, one in drafts.items()]

    def _learn(self, sequence: Sequence) -> None:
        """Update the acceptance rate from the tokens that really followed the last draft."""
        if last := self._last.pop(sequence, None):
            made = sequence.tokens[last.length :]
            for bucket, token, real in zip(last.buckets, last.proposal.tokens, made, strict=False):
                self._acceptance.record(bucket, token == real)
                if token != real:
                    break

    def _round(
        self, slots: DraftSlots, drafts: dict[Sequence, _Drafted], budget: DraftBudget
    ) -> None:
        guesses = {sequence: self._guess(sequence, one, budget) for sequence, one in drafts.items()}
        chunks = [slots.chunk(s, one.proposal.tokens, guesses[s]) for s, one in drafts.items()]
        began = time.perf_counter()
        outputs = iter(slots.runner.launch(chunks).collect())
        self._costs.record(sum(len(chunk.tokens) for chunk in chunks), time.perf_counter() - began)
        for sequence, drafted in drafts.items():
            answers = [(next(outputs), guess) for guess in (*guesses[sequence], None)]
            for output, guess in answers:
                bucket = self._acceptance.bucket(output)
                chance = (
                    self._acceptance.rate(bucket) if 0 <= output.token < self._vocabulary else 0
                )
                drafted.proposal.chances.append(drafted.chance * chance)
                drafted.proposal.tokens.append(output.token)
                drafted.buckets.append(bucket)
                if output.token != guess:
                    break

    def _guess(self, sequence: Sequence, drafted: _Drafted, budget: DraftBudget) -> list[int]:
        """Return the tokens that prompt lookup expects next, for the draft model to verify."""
        done = len(drafted.proposal.tokens)
        looked_up = self._lookup.repetition_in(sequence).propose(_LOOKUP_FOR_DRAFT).tokens
        if looked_up[:done] != drafted.proposal.tokens:
            return []
        return looked_up[done : budget.reserve(sequence, min(len(looked_up) + 1, MOST_DRAFTS)) - 1]


def _can_go_on(sequence: Sequence, drafted: _Drafted, budget: DraftBudget) -> bool:
    tokens = drafted.proposal.tokens
    wanted = len(tokens) + 1
    if not drafted.chance or (tokens and tokens[-1] in sequence.params.end_tokens):
        return False
    return wanted <= MOST_DRAFTS and budget.reserve(sequence, wanted) == wanted
