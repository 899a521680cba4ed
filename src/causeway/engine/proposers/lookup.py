"""Prompt lookup: where a text repeats an earlier passage, propose how that passage went on."""

from collections.abc import Iterator
from collections.abc import Sequence as Tokens
from itertools import count
from weakref import WeakKeyDictionary

from causeway.engine.proposers.base import Offer, Proposal
from causeway.engine.sequence import Sequence

_KEY_LENGTHS = (4, 2)  # n-grams that are looked up, the surer first
_MOST_DRAFTS = 15
_LEAST_CHANCE = 0.1
# How often the next token follows a match too, by the match's length, until a text shows its own.
_PRIOR = (0.0, 0.0, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8)
_PRIOR_TRIES = 4.0
_DECAY = 0.97  # of the counts, so that the rates follow a text that changes
_LONGEST = len(_PRIOR) - 1


class PromptLookup:
    def __init__(self) -> None:
        self._indexes: WeakKeyDictionary[Sequence, NgramIndex] = WeakKeyDictionary()

    def propose(self, offer: Offer) -> Iterator[tuple[Sequence, Proposal]]:
        for sequence in offer.sequences if offer.costs else ():
            if sequence.can_speculate:
                yield sequence, self.index_of(sequence).propose(_LEAST_CHANCE)

    def index_of(self, sequence: Sequence) -> "NgramIndex":
        if sequence not in self._indexes:
            self._indexes[sequence] = NgramIndex(
                sequence.tokens, sequence.prediction, sequence.rules.prompt_length
            )
        return self._indexes[sequence]


class NgramIndex:
    """Follows the earlier passage that one text seems to be repeating.

    It scores its prediction of every token, proposed or not. So it learns its acceptance rate
    without paying for a wrong draft, and a text that does not repeat costs almost nothing.
    """

    def __init__(self, text: list[int], prediction: Tokens[int] = (), start: int = 0) -> None:
        """A `prediction` of the text from `start` on is indexed as if it stood there before it."""
        self._text = text  # the sequence's own list, which grows
        self._inserted = len(prediction)
        self._tokens = tokens = [*text[:start], *prediction] if prediction else text
        self._length = len(tokens)  # how much of it has been indexed
        self._after: dict[tuple[int, ...], int] = {}  # the position after each latest occurrence
        for length in _KEY_LENGTHS:
            ngrams = zip(*(tokens[start:-1] for start in range(length)), strict=False)
            self._after.update(zip(ngrams, count(length)))
        self._hits = [rate * _PRIOR_TRIES for rate in _PRIOR]
        self._tries = [_PRIOR_TRIES] * len(_PRIOR)
        self._source = 0  # where the earlier passage goes on
        self._matched = 0  # how many tokens of it match the text's end
        self._look_up()
        if prediction:
            self._source = start
            self._matched = _LONGEST

    def propose(self, min_chance: float) -> Proposal:
        tokens = self._tokens
        if self._inserted:
            tokens += self._text[len(tokens) - self._inserted :]
        while self._length < len(tokens):
            self._observe(tokens[self._length])
        proposal = Proposal([], [])
        chance = 1.0
        for ahead in range(_MOST_DRAFTS if self._matched else 0):
            matched = min(self._matched + ahead, _LONGEST)
            chance *= self._hits[matched] / self._tries[matched]
            if chance < min_chance:
                break
            at = self._source + ahead
            token = tokens[at] if at < len(tokens) else proposal.tokens[at - len(tokens)]
            proposal.tokens.append(token)
            proposal.chances.append(chance)
        return proposal

    def _observe(self, token: int) -> None:
        self._length += 1
        if matched := self._matched:
            hit = self._tokens[self._source] == token
            self._hits[matched] = self._hits[matched] * _DECAY + hit
            self._tries[matched] = self._tries[matched] * _DECAY + 1
            self._source += 1
            self._matched = min(matched + 1, _LONGEST) if hit else 0
        self._look_up()

    def _look_up(self) -> None:
        end = self._length
        for length in _KEY_LENGTHS:
            if end >= length:
                ngram = tuple(self._tokens[end - length : end])
                if self._matched < length and (source := self._after.get(ngram)):
                    self._source = source
                    self._matched = length
                self._after[ngram] = end
