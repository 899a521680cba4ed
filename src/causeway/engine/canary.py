"""Telling a request that breaks the runner from a runner that is broken."""

from causeway.engine.sequence import Sequence
from causeway.runners.base import SequenceParams, TokenOutput


class Canary:
    """Listens to a sequence of one token, which a sound runner cannot fail."""

    def __init__(self) -> None:
        self.error: Exception | None = None  # of the last one, unless a step has passed since
        self._is_running = False

    def after_failure_of(self, sequence: Sequence) -> Sequence | None:
        if self._is_running or sequence.listener is self:
            return None
        self._is_running = True
        # A model without a head makes no token, so a failed embedding is followed by another.
        embeds = not sequence.params.needs_logits
        return Sequence(
            [0], SequenceParams(1, max_new_tokens=int(not embeds), keep_hidden=embeds), self
        )

    def scored(self, output: TokenOutput) -> None:
        pass

    def generated(self, output: TokenOutput, last: bool) -> bool:
        return True

    def ended(self, sequence: Sequence) -> None:
        self._is_running = False
        self.error = sequence.error
