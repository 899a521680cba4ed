"""Which sequences run in the next step, and with how many tokens each."""

import time
from collections import OrderedDict

from causeway.engine.blocks import BlockPool
from causeway.engine.sequence import Sequence
from causeway.engine.speculation import least_chance
from causeway.runners.base import Capacity, Chunk

Batch = dict[Sequence, Chunk]


class Scheduler:
    """First come, first served. The oldest sequence can always run, so every one finishes."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self.blocks = BlockPool(capacity.blocks)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: list[Sequence] = []  # oldest first, so a prompt under way is last
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self.blocks.release(sequence)
        self.waiting.pop(sequence, None)

    def next_batch(self) -> Batch:
        batch: Batch = {}
        budget = self._capacity.step_tokens
        while budget > 0 and (len(batch) < len(self.running) or self._admit()):
            sequence = self.running[len(batch)]
            if not self._make_room(sequence):
                break
            count = sequence.needed - sequence.computed
            if self._is_paged(sequence):
                count = min(count, budget)
                # Published before they are filled, so that samples of a prompt share them at once.
                self.blocks.publish(sequence, sequence.computed + count)
            elif sequence.memo is None:
                sequence.memo = {}  # its blocks now only stand for the memory that this takes
            batch[sequence] = sequence.chunk(count, self._guess(sequence))
            budget -= count
        return batch

    def start_over(self) -> None:
        """Forget the cache, which a step that failed has left half written."""
        while self.running:
            self._set_aside_youngest()
        self.blocks = BlockPool(self.blocks.size)

    def _guess(self, sequence: Sequence) -> list[int]:
        """Guesses take only blocks that are spare, and nobody's share of the step."""
        free_rows, others = self._capacity.free_rows, len(self.running)
        guesses = sequence.guess(
            self._capacity.step_tokens // others - 1, least_chance(others, free_rows)
        )
        return (
            guesses
            if guesses and self.blocks.grow(sequence, sequence.needed + len(guesses))
            else []
        )

    def _is_paged(self, sequence: Sequence) -> bool:
        limit = self._capacity.paged_length
        return limit is None or len(sequence.tokens) <= limit

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self._capacity.sequences:
            return False
        sequence = next(iter(self.waiting))
        if not self.blocks.admit(sequence, reuse=self._is_paged(sequence)):
            return False
        del self.waiting[sequence]
        self.running.append(sequence)
        if sequence.started is None:
            sequence.started, sequence.cached = time.perf_counter(), sequence.computed
        return True

    def _make_room(self, sequence: Sequence) -> bool:
        while not self.blocks.grow(sequence, sequence.needed):
            self.preemptions += 1
            if self._set_aside_youngest() is sequence:
                return False
        return True

    def _set_aside_youngest(self) -> Sequence:
        sequence = self.running.pop()
        self.blocks.release(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        return sequence
