"""Which sequences run in the next step, and with how many tokens each."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterable

from causeway.engine.blocks import BlockPool
from causeway.engine.costs import StepCosts
from causeway.engine.proposers.base import Offer, Proposer
from causeway.engine.sequence import Sequence
from causeway.runners.base import BLOCK, Capacity, Chunk

Batch = dict[Sequence, Chunk]


class Scheduler:
    """First come, first served. The oldest sequence can always run, so every one finishes."""

    def __init__(
        self, capacity: Capacity, proposers: Iterable[Proposer], close_slot: Callable[[int], None]
    ) -> None:
        self._capacity = capacity
        self.proposers = list(proposers)
        self.costs = StepCosts(capacity.step_overhead_rows)
        self._close_slot = close_slot
        self._free_slots = list(reversed(range(capacity.sequences)))
        self.blocks = BlockPool(capacity.blocks)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: list[Sequence] = []  # oldest first, so a prefill under way is last
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot >= 0:
            self.running.remove(sequence)
            self._release(sequence)
        self.waiting.pop(sequence, None)

    def next_batch(self) -> Batch:
        counts = self._share_out(0, self._capacity.step_tokens)
        drafts = self._propose(list(counts), self._capacity.step_tokens - sum(counts.values()))
        return {s: s.chunk(count, drafts.get(s, ())) for s, count in counts.items()}

    def batch_after(self, in_flight: Batch) -> Batch:
        """The step after one that is still running, if it does not depend on that one's tokens.

        Empty otherwise, and where draft tokens pay better. It preempts no sequence.
        """
        running = self.running
        capacity = self._capacity
        if (
            not capacity.overlaps
            or self._speculates(len(running))
            or self.blocks.free < len(running)
            or not all(s in in_flight and s.can_run_ahead(in_flight[s]) for s in running)
        ):
            return {}
        batch: Batch = {}
        for sequence in running:
            if not sequence.has_one_token_left:
                if sequence.needed % BLOCK == 0:
                    self.blocks.grow(sequence, sequence.needed + 1)
                    self.blocks.publish(sequence, sequence.needed)
                batch[sequence] = sequence.pending_chunk()
        admitted = self._share_out(len(running), capacity.step_tokens - len(batch))
        return batch | {sequence: sequence.chunk(count) for sequence, count in admitted.items()}

    def _share_out(self, first: int, budget: int) -> dict[Sequence, int]:
        """Tokens for the running sequences from the `first` on, and for any that are admitted."""
        counts: dict[Sequence, int] = {}
        running = self.running
        while budget > 0 and (first + len(counts) < len(running) or self._admit()):
            sequence = running[first + len(counts)]
            if sequence.needed > len(sequence.blocks) * BLOCK and not self._make_room(sequence):
                break
            count = sequence.needed - sequence.computed
            if count > budget and self._is_paged(sequence):
                count = budget
            end = sequence.computed + count
            if end // BLOCK > sequence.published and self._is_paged(sequence):
                # Published before they are filled, so that samples of a prompt share them at once.
                self.blocks.publish(sequence, end)
            counts[sequence] = count
            budget -= count
        return counts

    def start_over(self) -> None:
        """Forget the cache, which a step that failed has left half written."""
        while self.running:
            self._preempt_youngest()
        self.blocks = BlockPool(self.blocks.size)

    def _propose(self, sequences: list[Sequence], budget: int) -> dict[Sequence, list[int]]:
        """Draft tokens use only free blocks, and at most an equal share of the token budget."""
        drafts: dict[Sequence, list[int]] = {}
        share = budget // max(1, len(sequences))
        costs = self.costs if self._speculates(len(sequences)) else None
        rows = len(sequences)

        def reserve(sequence: Sequence, count: int) -> int:
            count = min(count, share, sequence.draft_room)
            if self._capacity.paged_length is not None:
                count = min(count, self._capacity.paged_length - sequence.needed)
            return count if count > 0 and self.blocks.grow(sequence, sequence.needed + count) else 0

        for proposer in self.proposers if share > 0 else ():
            undrafted = [s for s in sequences if s not in drafts] if drafts else sequences
            for sequence, proposal in proposer.propose(Offer(undrafted, costs, reserve)):
                worth = 0
                for chance in proposal.chances:
                    if chance < (costs.min_chance(len(sequences), rows + worth) if costs else 1):
                        break
                    worth += 1
                if count := reserve(sequence, worth):
                    drafts[sequence] = proposal.tokens[:count]
                    rows += count
        return drafts

    def _speculates(self, sequences: int) -> bool:
        capacity = self._capacity
        return capacity.step_overhead_rows > 0 and sequences <= capacity.speculating_sequences

    def _is_paged(self, sequence: Sequence) -> bool:
        limit = self._capacity.paged_length
        return limit is None or sequence.needed <= limit

    def _admit(self) -> bool:
        if not self.waiting or not self._free_slots:
            return False
        sequence = next(iter(self.waiting))
        if not self.blocks.admit(sequence, reuse=self._is_paged(sequence)):
            return False
        del self.waiting[sequence]
        self.running.append(sequence)
        sequence.slot = self._free_slots.pop()
        if sequence.started is None:
            sequence.started = time.perf_counter()
            sequence.cached = sequence.computed
        return True

    def _make_room(self, sequence: Sequence) -> bool:
        while not self.blocks.grow(sequence, sequence.needed):
            self.preemptions += 1
            if self._preempt_youngest() is sequence:
                return False
        return True

    def _preempt_youngest(self) -> Sequence:
        """It goes to the head of the queue, and its keys and values are computed again later."""
        sequence = self.running.pop()
        self._release(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        return sequence

    def _release(self, sequence: Sequence) -> None:
        self.blocks.release(sequence)
        self._close_slot(sequence.slot)
        self._free_slots.append(sequence.slot)
        sequence.slot = -1
        sequence.is_open = False
