"""The rules that a sequence's tokens are drawn by, and what they ask for at each position."""

import hashlib
import math
import struct
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from causeway.runners.base import Draw, Sampling


@dataclass(frozen=True, slots=True)
class Rules:
    max_new_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    sample: int = 0  # which of a prompt's samples this is
    end_tokens: frozenset[int] = frozenset()
    min_new_tokens: int = 0
    max_time: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    biases: tuple[tuple[int, float], ...] = ()
    bad_words: tuple[list[int], ...] = ()
    alternatives: int | None = None  # None computes no log-probabilities
    score_from: int | None = None  # the first token of the prompt that is scored; at least 1
    keep_logits: bool = False
    adapter: int = 0

    def draw(self, tokens: list[int], prompt_length: int) -> Draw:
        """How to choose the token after `tokens`. It depends on them alone, not on any state."""
        made = len(tokens) - prompt_length
        biases = list(self.biases)
        if self.presence_penalty or self.frequency_penalty:
            biases += [
                (token, -self.presence_penalty - count * self.frequency_penalty)
                for token, count in Counter(tokens[prompt_length:]).items()
            ]
        if self.bad_words or self.no_repeat_ngram_size or made < self.min_new_tokens:
            biases += [(token, -math.inf) for token in self._forbidden(tokens, made)]
        repeated = tokens if self.sampling.repetition_penalty != 1 else ()
        return Draw(self.sampling, uniform(self.seed, self.sample, made), repeated, biases)

    def _forbidden(self, tokens: list[int], made: int) -> Iterator[int]:
        if made < self.min_new_tokens:
            yield from self.end_tokens
        for *start, last in self.bad_words:
            if not start or tokens[-len(start) :] == start:
                yield last
        if self.no_repeat_ngram_size == 1:
            yield from set(tokens)
        elif self.no_repeat_ngram_size:
            yield from (tokens[at] for at in recurrences(tokens, self.no_repeat_ngram_size - 1))


def recurrences(tokens: list[int], length: int) -> Iterator[int]:
    """The position that follows each earlier occurrence of the last `length` tokens."""
    tail, end = tokens[-length:], length - 1
    while True:
        try:
            end = tokens.index(tail[-1], end, -1) + 1
        except ValueError:
            return
        if tokens[end - length : end] == tail:
            yield end


def uniform(seed: int, sample: int, position: int) -> float:
    """A random number in [0, 1) that is a function of its place, not of what was drawn before."""
    digest = hashlib.blake2b(struct.pack("<3Q", seed, sample, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53
