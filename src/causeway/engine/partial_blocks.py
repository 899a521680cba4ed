"""Finding a cached block that starts like a prompt's next one, so that its start can be copied.

Whole blocks are shared by every client, as nobody can guess 32 tokens at once. A match of single
tokens would let a client read another's prompt from the timings, so only a batch job uses this.
"""

import bisect
from collections.abc import Sequence

from causeway.base.prefixes import shared_length

_Entry = tuple[bytes, tuple[int, ...], int]  # the digest of what precedes a block, its tokens, it


class PartialBlocks:
    def __init__(self) -> None:
        self._entries: list[_Entry] = []  # sorted, so the longest match is a neighbour
        self._entry_of: dict[int, _Entry] = {}

    def __contains__(self, block: int) -> bool:
        return block in self._entry_of

    def find(self, before: bytes, tokens: Sequence[int]) -> tuple[int, int]:
        """Return how many of the tokens the best block starts with, and that block."""
        at = bisect.bisect(self._entries, (before, tuple(tokens)))
        near = (one for one in self._entries[max(0, at - 1) : at + 1] if one[0] == before)
        return max(((shared_length(own, tokens), block) for _, own, block in near), default=(0, 0))

    def add(self, before: bytes, tokens: Sequence[int], block: int) -> None:
        if block not in self and self.find(before, tokens)[0] < len(tokens):
            entry = self._entry_of[block] = (before, tuple(tokens), block)
            bisect.insort(self._entries, entry)

    def discard(self, block: int) -> None:
        if entry := self._entry_of.pop(block, None):
            del self._entries[bisect.bisect_left(self._entries, entry)]
