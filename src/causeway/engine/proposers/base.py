"""What a proposer is given, and what it offers."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from causeway.engine.costs import StepCosts
from causeway.engine.sequence import Sequence


class Proposal(NamedTuple):
    tokens: list[int]
    chances: list[float]  # for each token, that it and all before it are accepted


class DraftBudget(NamedTuple):
    """The room that a step has for draft tokens."""

    sequences: list[Sequence]  # those of the step that have none yet
    costs: StepCosts | None  # None if only tokens that are certain will be taken
    # Reserves KV blocks for up to this many draft tokens of a sequence, and returns for how many.
    reserve: Callable[[Sequence, int], int]


class Proposer(Protocol):
    def propose(self, budget: DraftBudget) -> Iterable[tuple[Sequence, Proposal]]:
        """Guess the next tokens of some sequences. The scheduler keeps the likely ones."""
