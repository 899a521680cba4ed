"""Finding where a run of tokens has occurred before, for prompt lookup and for banning repeats."""

from collections.abc import Iterable


def spell(tokens: Iterable[int]) -> str:
    """Spell tokens as one character each. Python searches such a text faster than any index."""
    return "".join(map(chr, tokens))


def occurrence_before(text: str, ngram: str, end: int) -> int:
    """Return the end of an n-gram's latest occurrence that ends before `end`, or else -1."""
    start = text.rfind(ngram, 0, end - 1) if end > 0 else -1
    return start + len(ngram) if start >= 0 else -1
