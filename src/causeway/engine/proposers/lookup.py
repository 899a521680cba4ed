"""Prompt lookup: where a text repeats an earlier passage, propose how that passage went on."""

from collections.abc import Iterator
from collections.abc import Sequence as Tokens
from weakref import WeakKeyDictionary

from causeway.engine.ngrams import occurrence_before, spell
from causeway.engine.proposers.base import DraftBudget, Proposal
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
        self._repetitions: WeakKeyDictionary[Sequence, Repetition] = WeakKeyDictionary()

    def propose(self, budget: DraftBudget) -> Iterator[tuple[Sequence, Proposal]]:
        for sequence in budget.sequences if budget.costs else ():
            if sequence.can_speculate:
                yield sequence, self.repetition_in(sequence).propose(_LEAST_CHANCE)

    def repetition_in(self, sequence: Sequence) -> "Repetition":
        if sequence not in self._repetitions:
            self._repetitions[sequence] = Repetition(
                sequence.tokens, sequence.prediction, sequence.params.prompt_length
            )
        return self._repetitions[sequence]


class Repetition:
    """Follows the earlier passage that one text seems to be repeating.

    It scores its prediction of every token, proposed or not. So it learns its acceptance rate
    without paying for a wrong draft, and a text that does not repeat costs almost nothing.
    """

    def __init__(self, text: list[int], prediction: Tokens[int] = (), start: int = 0) -> None:
        """`prediction` is the expected text from `start` on. It is searched like the prompt."""
        self._tokens = text  # the sequence's own list, which grows
        self._inserted = len(prediction)
        self._text = spell([*text[:start], *prediction] if prediction else text)
        self._hits = [rate * _PRIOR_TRIES for rate in _PRIOR]
        self._tries = [_PRIOR_TRIES] * len(_PRIOR)
        self._source = 0  # where the earlier passage goes on
        self._matched = 0  # how many tokens of it match the text's end
        self._look_up()
        if prediction:
            self._source = start
            self._matched = _LONGEST

    def propose(self, min_chance: float) -> Proposal:
        for letter in spell(self._tokens[len(self._text) - self._inserted :]):
            self._observe(letter)
        text = self._text
        proposal = Proposal([], [])
        chance = 1.0
        for ahead in range(_MOST_DRAFTS if self._matched else 0):
            matched = min(self._matched + ahead, _LONGEST)
            chance *= self._hits[matched] / self._tries[matched]
            if chance < min_chance:
                break
            at = self._source + ahead
            token = ord(text[at]) if at < len(text) else proposal.tokens[at - len(text)]
            proposal.tokens.append(token)
            proposal.chances.append(chance)
        return proposal

    def _observe(self, token: str) -> None:
        self._text += token
        if matched := self._matched:
            hit = self._text[self._source] == token
            self._hits[matched] = self._hits[matched] * _DECAY + hit
            self._tries[matched] = self._tries[matched] * _DECAY + 1
            self._source += 1
            self._matched = min(matched + 1, _LONGEST) if hit else 0
        self._look_up()

    def _look_up(self) -> None:
        text = self._text
        for length in (length for length in _KEY_LENGTHS if length > self._matched):
            if (source := occurrence_before(text, text[-length:], len(text))) > 0:
                self._source = source
                self._matched = length
