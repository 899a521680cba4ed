"""The prefix cache of a model with recurrent layers: copies of its state, found by digest.

A snapshot is as large as dozens of KV blocks, so only a few positions get one.
"""

from collections import OrderedDict
from collections.abc import Collection

from causeway.engine.sequence import Sequence
from causeway.runners.base import BLOCK

# A chat's next turn often rewrites the end of this turn's prompt, such as an opened thought.
_REWRITTEN_TOKENS = 16


def prompt_points(sequence: Sequence, matched: int) -> list[int]:
    """Return where a newly admitted sequence should take snapshots of its prompt.

    One is near the prompt's end. The other is where it parts from the `matched` blocks of earlier
    prompts, if that is well past the snapshot that it starts from.
    """
    params = sequence.params
    margin = _REWRITTEN_TOKENS if params.max_new_tokens else 0
    end = min(sequence.unanswered, params.prompt_length - 1 - margin) // BLOCK * BLOCK
    parting = [matched * BLOCK] if sequence.computed + BLOCK < matched * BLOCK < end else []
    return [*parting, end] if end > sequence.computed else []


class Snapshots:
    def __init__(self, count: int) -> None:
        self._free = list(reversed(range(count)))
        self._numbers: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self.unfilled: set[bytes] = set()  # that the step which is being scheduled will take

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._numbers

    def use(self, digest: bytes) -> int:
        self._numbers.move_to_end(digest)
        return self._numbers[digest]

    def reserve(self, digest: bytes) -> int | None:
        """Return the number for a new snapshot, or None if it exists or there is no room."""
        if digest in self._numbers:
            return None
        if not self._free:
            self.drop(next(iter(self._numbers), None))
        if not self._free:
            return None
        self.unfilled.add(digest)
        return self._numbers.setdefault(digest, self._free.pop())

    def drop(self, digest: bytes | None) -> None:
        if digest and digest in self._numbers and digest not in self.unfilled:
            self._free.append(self._numbers.pop(digest))

    def retract(self, numbers: Collection[int]) -> None:
        """Forget snapshots that were scheduled, but never taken."""
        self.unfilled.clear()
        for digest in [digest for digest, number in self._numbers.items() if number in numbers]:
            self.drop(digest)
