"""Whether two answers to one payload agree, and if not, where and why they part."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from causeway.base.errors import brief
from causeway.base.prefixes import shared_length
from causeway.compare.results import Answer, Trace

# In nats. bf16 spaces logits between 16 and 32 by 0.125, and each of two tokens may be off by one.
TIE = 0.3
_EXCERPT = 30  # characters


class Kind(Enum):
    EQUAL = "equal"
    TIE = "part at a rounding tie"
    DIFFERENT = "different"
    SHAPE = "different in shape"
    FAILED = "failed"

    @property
    def passes(self) -> bool:
        return self in (Kind.EQUAL, Kind.TIE)


@dataclass(frozen=True)
class Verdict:
    kind: Kind
    details: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Difference:
    where: str
    a: Any
    b: Any
    of_shape: bool

    def __str__(self) -> str:
        if self.of_shape:
            return f"{self.where}: A has {_shape(self.a)}, and B has {_shape(self.b)}"
        if not isinstance(self.a, str):
            return f"{self.where}: A has {self.a}, and B has {self.b}"
        at = shared_length(self.a, self.b)
        before = self.a[max(0, at - _EXCERPT) : at]
        a, b = (text[at : at + _EXCERPT] for text in (self.a, self.b))
        return f"{self.where} parts at character {at}, after {before!r}: A {a!r}, B {b!r}"


def _shape(value: Any) -> str:
    if isinstance(value, dict):
        return f"an object with {brief(sorted(value))}"
    if isinstance(value, list):
        return f"a list of {len(value)}"
    return {str: "a string", bool: "a boolean", type(None): "null"}.get(type(value), "a number")


@dataclass(frozen=True)
class Judge:
    texts: tuple[Mapping[int, str], Mapping[int, str]]  # of each side's tokens, by id
    ignored: Collection[str]  # keys of a reply
    tolerance: float  # between numbers

    def __call__(self, a: Answer, b: Answer) -> Verdict:
        if errors := [f"{name}: {one.error}" for name, one in (("A", a), ("B", b)) if one.error]:
            return Verdict(Kind.FAILED, tuple(errors))
        other_sampling = next(filter(None, map(_other_sampling, a.traces, b.traces)), None)
        differences = list(self._differences(a.reply, b.reply, "reply"))
        if not differences:
            return (
                Verdict(Kind.DIFFERENT, (other_sampling,))
                if other_sampling
                else Verdict(Kind.EQUAL)
            )
        shapes = (one for one in differences if one.of_shape and not _follows_tokens(one))
        if misfit := next(shapes, None):
            return Verdict(Kind.SHAPE, (str(misfit),))
        first = next((one for one in differences if isinstance(one.a, str)), differences[0])
        if note := next(filter(None, map(self._other_prompt, a.traces, b.traces)), None):
            return Verdict(Kind.DIFFERENT, (str(first), note))
        if other_sampling:
            return Verdict(Kind.DIFFERENT, (str(first), other_sampling))
        partings = list(filter(None, map(self._parting, a.traces, b.traces)))
        is_tie = partings and len(a.traces) == len(b.traces) and all(tie for tie, _ in partings)
        notes = [note for _, note in partings]
        if a.traces and b.traces and not partings:
            notes = ["the tokens are the same, so the handlers treat them differently"]
        return Verdict(Kind.TIE if is_tie else Kind.DIFFERENT, (str(first), *notes))

    def _differences(self, a: Any, b: Any, where: str) -> Iterator[_Difference]:
        if isinstance(a, dict) and isinstance(b, dict):
            a, b = ({k: v for k, v in one.items() if k not in self.ignored} for one in (a, b))
            if a.keys() != b.keys():
                yield _Difference(where, a, b, of_shape=True)
            for key in (key for key in a if key in b):
                yield from self._differences(a[key], b[key], f"{where}.{key}")
        elif _shape(a) != _shape(b):
            yield _Difference(where, a, b, of_shape=True)
        elif isinstance(a, list):
            for index, pair in enumerate(zip(a, b, strict=True)):
                yield from self._differences(*pair, f"{where}[{index}]")
        elif a != b and not (_shape(a) == "a number" and abs(a - b) <= self.tolerance):
            yield _Difference(where, a, b, of_shape=False)

    def _names(self, a: list[int], b: list[int], at: int) -> tuple[str, str]:
        """Of each side's token there. A side whose tokenizer is unknown borrows the other's."""
        of_a, of_b = self.texts
        return _name(a, at, of_a or of_b), _name(b, at, of_b or of_a)

    def _other_prompt(self, a: Trace, b: Trace) -> str | None:
        if a.prompt == b.prompt:
            return None
        at = shared_length(a.prompt, b.prompt)
        of_a, of_b = self._names(a.prompt, b.prompt, at)
        if of_a == of_b:
            return f"the tokenizers differ: {of_a} is {a.prompt[at]} to A, and {b.prompt[at]} to B"
        names = f"A has {of_a}, and B has {of_b}"
        return f"the models were given different prompts: at token {at}, {names}"

    def _parting(self, a: Trace, b: Trace) -> tuple[bool, str] | None:
        """Whether the first tokens that differ are a tie, and their log-probabilities."""
        at = shared_length(a.tokens, b.tokens)
        if a.tokens == b.tokens:
            return None
        if at >= min(len(a.likeliest), len(b.likeliest)):
            return False, f"A made {len(a.tokens)} tokens, and B made {len(b.tokens)}"
        choices = (a.tokens[at], b.tokens[at])
        gaps = []
        said = []
        for name, scores in (("A", a.likeliest[at]), ("B", b.likeliest[at])):
            first, second = (scores.get(token, -math.inf) for token in choices)
            gaps.append(abs(first - second))
            shown = (
                f"{scores[t]:.3f}" if t in scores else f"under {min(scores.values()):.1f}"
                for t in choices
            )
            said.append(f"{' and '.join(shown)} under {name}")
        names = "A chose {} and B {}".format(*self._names(a.tokens, b.tokens, at))
        return max(gaps) <= TIE, f"at token {at}, {names}; log-probabilities {', '.join(said)}"


def _name(tokens: list[int], at: int, texts: Mapping[int, str]) -> str:
    if at >= len(tokens):
        return "nothing"
    return repr(texts[tokens[at]]) if tokens[at] in texts else f"token {tokens[at]}"


def _other_sampling(a: Trace, b: Trace) -> str | None:
    if bool(a.sampling) != bool(b.sampling):
        return f"only {'A' if a.sampling else 'B'} samples"
    for name, value in a.sampling.items():
        if value != b.sampling[name]:
            return f"A samples with {name} {value}, and B with {b.sampling[name]}"
    return None


def _follows_tokens(difference: _Difference) -> bool:
    """Whether it is only in the length of an inner list, which may have an item for each token."""
    are_lists = all(isinstance(value, list) and value for value in (difference.a, difference.b))
    return are_lists and difference.where != "reply"
