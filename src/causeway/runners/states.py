"""How far each slot's recurrent state has got, and so what a chunk does with it."""

from typing import NamedTuple

from causeway.runners.base import Chunk


class StateUse(NamedTuple):
    """A runner keeps states in numbered cells: first the slots', and then the snapshots."""

    slot: int
    first: int  # the state has taken in the tokens before this. It lags after accepted drafts.
    commit: int  # it takes in the tokens before this, and runs the later ones on a copy
    snapshot_cell: int
    snapshot_at: int  # the position before which that cell gets a copy, or -1


class StatePositions:
    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._reached = [0] * slots

    def restore(self, slot: int, snapshot: int, length: int) -> int:
        """Note that a slot goes on from a snapshot, and return the snapshot's cell."""
        self._reached[slot] = length
        return self._slots + snapshot

    def advance(self, chunk: Chunk, commits: bool = True) -> StateUse:
        first = self._reached[chunk.slot] if chunk.start else 0
        certain = chunk.start + len(chunk.tokens) - chunk.drafts
        commit = self._reached[chunk.slot] = max(first, certain * commits)
        position, snapshot = chunk.snapshot or (-1, 0)
        at = position if first <= position < commit else -1
        return StateUse(chunk.slot, first, commit, self._slots + snapshot, at)
