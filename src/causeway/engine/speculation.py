"""Guessing a sequence's next tokens from its own text, so that one step can confirm several.

Each position is still drawn as it would have been, and a guess stands only if it equals the draw.
So guesses change how fast a reply comes, and never the reply.
"""

import math
from itertools import count

_KEY_LENGTHS = (4, 2)  # runs of tokens that are looked up, the surer first
_MOST_GUESSES = 15
# How often the next token follows a match too, by the match's length, until a text shows its own.
_PRIOR = (0.0, 0.0, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8)
_PRIOR_TRIES = 4.0
_MEMORY = 0.97  # so that the rates follow a text that changes its ways
_LONGEST = len(_PRIOR) - 1


class Lookup:
    """Follows the earlier passage that the text seems to be repeating.

    It scores its prediction of every token, guessed or not. So it learns when to guess without
    paying for a wrong guess, and a text that does not repeat costs almost nothing.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens  # the sequence's own list, which grows
        self._after: dict[tuple[int, ...], int] = {}  # the position after a run's latest occurrence
        for length in _KEY_LENGTHS:
            runs = zip(*(tokens[start:-1] for start in range(length)), strict=False)
            self._after.update(zip(runs, count(length)))
        self._hits = [rate * _PRIOR_TRIES for rate in _PRIOR]
        self._tries = [_PRIOR_TRIES] * len(_PRIOR)
        self._source = self._matched = 0  # where the passage goes on, and how much of it matches
        self._look()

    def observe(self) -> None:
        """Take in the token that was just appended."""
        if matched := self._matched:
            hit = self._tokens[self._source] == self._tokens[-1]
            self._hits[matched] = self._hits[matched] * _MEMORY + hit
            self._tries[matched] = self._tries[matched] * _MEMORY + 1
            self._source += 1
            self._matched = min(matched + 1, _LONGEST) if hit else 0
        self._look()

    def guess(self, most: int, least_chance: float) -> list[int]:
        """As many tokens as are all right with at least that chance."""
        tokens, chance = self._tokens, 1.0
        guesses: list[int] = []
        while self._matched and len(guesses) < min(most, _MOST_GUESSES):
            matched, at = min(self._matched + len(guesses), _LONGEST), self._source + len(guesses)
            chance *= self._hits[matched] / self._tries[matched]
            if chance < least_chance:
                break
            guesses.append(tokens[at] if at < len(tokens) else guesses[at - len(tokens)])
        return guesses

    def _look(self) -> None:
        tokens = self._tokens
        for length in _KEY_LENGTHS:
            if len(tokens) >= length:
                run = tuple(tokens[-length:])
                if self._matched < length and (source := self._after.get(run)):
                    self._source, self._matched = source, length
                self._after[run] = len(tokens)


def least_chance(sequences: int, free_rows: float) -> float:
    """How likely a guess must be to be worth its row.

    A step costs about `free_rows + rows`, as reading the weights costs as much as multiplying
    `free_rows` by them. A guess pays if its chance beats a row's share of that; twice, to be safe.
    """
    return min(0.9, 2 * sequences / (free_rows + sequences)) if free_rows else math.inf
