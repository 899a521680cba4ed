"""Tokens that are forbidden because of those just before them: bad words and repeated n-grams."""

from collections.abc import Iterator
from collections.abc import Sequence as Tokens

from causeway.base.sampling import Sampling


class BadWords:
    """Words of several tokens, indexed by all but their last. A request's sequences share it."""

    def __init__(self, sampling: Sampling) -> None:
        self._endings: dict[tuple[int, ...], set[int]] = {}
        self._lengths: dict[int, set[int]] = {}  # of the starts that end in each token
        for *start, last in sampling.bad_words_ids:
            if start:  # the runner forbids a single token itself, as a bias
                self._endings.setdefault(tuple(start), set()).add(last)
                self._lengths.setdefault(start[-1], set()).add(len(start))

    def __bool__(self) -> bool:
        return bool(self._endings)

    def after(self, tokens: list[int], drafts: Tokens[int]) -> Iterator[int]:
        for length in self._lengths.get((drafts or tokens)[-1], ()):
            yield from self._endings.get((*tokens[-length:], *drafts)[-length:], ())


class RepeatedNgrams:
    """One sequence's tokens, indexed as they arrive, so that a step does not search them all."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._positions: dict[int, list[int]] = {}
        self._indexed = 0

    def after(self, tokens: list[int], drafts: Tokens[int]) -> Iterator[int]:
        for position in range(self._indexed, len(tokens)):
            self._positions.setdefault(tokens[position], []).append(position)
        self._indexed = len(tokens)
        if self._size == 1:
            yield from (*self._positions, *drafts)
            return
        text = [*tokens, *drafts] if drafts else tokens
        tail = text[1 - self._size :]
        for position in (*self._positions.get(text[-1], ()), *range(len(tokens), len(text))):
            end = position + 1
            if len(tail) <= end < len(text) and text[end - len(tail) : end] == tail:
                yield text[end]
