"""The sequences that wait for a slot, request by request."""

from collections import OrderedDict
from collections.abc import Iterator

from causeway.engine.sequence import Sequence


class Waiting:
    def __init__(self) -> None:
        self._groups: OrderedDict[object, OrderedDict[Sequence, None]] = OrderedDict()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for group in self._groups.values() for sequence in group)

    def heads(self) -> Iterator[Sequence]:
        """Yield the next sequence of each request, oldest request first."""
        return (next(iter(group)) for group in self._groups.values())

    def append(self, sequence: Sequence) -> None:
        self._groups.setdefault(sequence.group, OrderedDict())[sequence] = None
        self._count += 1

    def put_back(self, sequence: Sequence) -> None:
        """Put a sequence first in its request, and that request first in the queue."""
        self.append(sequence)
        self._groups[sequence.group].move_to_end(sequence, last=False)
        self._groups.move_to_end(sequence.group, last=False)

    def discard(self, sequence: Sequence) -> None:
        if sequence in (group := self._groups.get(sequence.group, OrderedDict())):
            del group[sequence]
            self._count -= 1
            if not group:
                del self._groups[sequence.group]
