"""What a proposer offers, and what a draft token must be worth."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from causeway.engine.sequence import Sequence
from causeway.runners.base import Capacity

# Reserves KV blocks for up to this many draft tokens of a sequence, and returns for how many.
Reserve = Callable[[Sequence, int], int]


class Proposal(NamedTuple):
    tokens: list[int]
    chances: list[float]  # for each token, that it and all before it are accepted


class Proposer(Protocol):
    def propose(
        self, sequences: list[Sequence], min_chance: float, reserve: Reserve
    ) -> Iterable[tuple[Sequence, Proposal]]:
        """Tokens to follow some of the sequences. Those below `min_chance` will be dropped."""


def min_chance(capacity: Capacity, sequences: int) -> float:
    """How likely a draft token must be to be worth its row. At 1, only a certain one is.

    A step costs about `step_overhead_rows + rows`. A draft token pays if its chance beats a row's
    share of that; twice, to be safe.
    """
    if not capacity.step_overhead_rows or sequences > capacity.speculating_sequences:
        return 1.0
    return min(0.9, 2 * sequences / (capacity.step_overhead_rows + sequences))
