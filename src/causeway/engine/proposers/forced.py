"""The tokens that a grammar leaves no choice about."""

from collections.abc import Iterator

from causeway.engine.proposers.base import DraftBudget, Proposal
from causeway.engine.sequence import Sequence


class ForcedTokens:
    def propose(self, budget: DraftBudget) -> Iterator[tuple[Sequence, Proposal]]:
        for sequence in budget.sequences:
            if sequence.guide and sequence.draft_room > 0 and (tokens := sequence.forced()):
                yield sequence, Proposal(tokens, [1.0] * len(tokens))
