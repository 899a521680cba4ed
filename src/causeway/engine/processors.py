"""Logits processors that depend on the tokens before a position.

They run on the host, and tell the runner what to do through that position's `Query`. Each is given
the sequence's tokens, and the draft tokens that lie between those and the position.
"""

import math
from collections.abc import Callable, Iterable
from collections.abc import Sequence as Tokens
from dataclasses import dataclass

from causeway.engine.ngrams import occurrence_before, spell
from causeway.runners.base import Query

Processor = Callable[[list[int], Tokens[int], Query], Query]


def _banning(query: Query, tokens: Iterable[int]) -> Query:
    return query._replace(biases=(*query.biases, *((token, -math.inf) for token in tokens)))


class SequenceBias:
    """Adds a bias to the last token of a run, wherever the rest of that run has just occurred.

    A bad word is a run with a bias of minus infinity. All of a request's sequences share one.
    """

    def __init__(self, runs: Iterable[tuple[Tokens[int], float]]) -> None:
        self._endings: dict[tuple[int, ...], list[tuple[int, float]]] = {}
        self._lengths: dict[int, set[int]] = {}  # of the starts that end in each token
        for (*start, last), bias in runs:
            self._endings.setdefault(tuple(start), []).append((last, bias))
            if start:
                self._lengths.setdefault(start[-1], set()).add(len(start))

    def __call__(self, tokens: list[int], drafts: Tokens[int], query: Query) -> Query:
        biases = [*query.biases, *self._endings.get((), ())]
        for length in self._lengths.get((drafts or tokens)[-1], ()):
            if length <= len(tokens) + len(drafts):
                biases += self._endings.get((*tokens[-length:], *drafts)[-length:], ())
        return query._replace(biases=tuple(biases))


class NoRepeatNgram:
    """Bans each token that would repeat an n-gram of one sequence."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._text = ""

    def __call__(self, tokens: list[int], drafts: Tokens[int], query: Query) -> Query:
        self._text += spell(tokens[len(self._text) :])
        text = self._text + spell(drafts)
        start = text[max(0, len(text) + 1 - self._size) :]
        banned = set()
        end = len(text)
        while (end := occurrence_before(text, start, end)) >= 0:
            banned.add(ord(text[end]))
        return _banning(query, banned)


@dataclass(frozen=True)
class SuppressAt:
    """Bans some tokens at one position."""

    position: int
    banned: Tokens[int]

    def __call__(self, tokens: list[int], drafts: Tokens[int], query: Query) -> Query:
        return _banning(query, self.banned) if len(tokens) + len(drafts) == self.position else query


@dataclass(frozen=True)
class ForceAt:
    """Puts one token at one position, in place of a sample."""

    position: int
    token: int

    def __call__(self, tokens: list[int], drafts: Tokens[int], query: Query) -> Query:
        return Query(self.token) if len(tokens) + len(drafts) == self.position else query
