"""Comparing the starts of texts, or of lists of tokens."""

from collections.abc import Sequence
from typing import Any


def shared_length(*sequences: Sequence[Any]) -> int:
    """Return the length of the prefix that all the sequences have."""
    columns = enumerate(zip(*sequences, strict=False))
    return next((n for n, items in columns if len(set(items)) > 1), min(map(len, sequences)))
