"""Which sequences run in the next step, and with how many tokens each."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate, islice

from causeway.engine.costs import StepCosts
from causeway.engine.memory import Memory
from causeway.engine.proposers.base import DraftBudget, Proposer
from causeway.engine.sequence import Sequence
from causeway.engine.waiting import Waiting
from causeway.runners.base import BLOCK, Capacity, Chunk

Batch = dict[Sequence, Chunk]

_REGROW_STEPS = 500  # after which a token budget that was halved is doubled
_LOOKAHEAD = 32  # waiting requests that are searched for one that fits the free blocks
_SLOW_MASK = 0.002  # seconds, which an ordinary grammar stays far below
_MASK_SECONDS_A_STEP = 0.03  # for all that are slower


def _taking_turns(decodes: list[Sequence]) -> list[Sequence]:
    """Leave out those with slow grammars that ran last, so that they do not hold up the others."""
    slow = sorted((s for s in decodes if s.mask_seconds > _SLOW_MASK), key=lambda s: s.masked_at)
    before = accumulate((s.mask_seconds for s in slow), initial=0.0)
    resting = {s for s, spent in zip(slow, before, strict=False) if spent > _MASK_SECONDS_A_STEP}
    return [s for s in decodes if s not in resting] if resting else decodes


class Scheduler:
    """Requests get equal shares of the slots, and otherwise are served in the order they came.

    A request's oldest sequence is the last to be preempted, so every request finishes.
    """

    def __init__(self, capacity: Capacity, memory: Memory, proposers: Iterable[Proposer]) -> None:
        self._capacity = capacity
        self.memory = memory
        self.proposers = list(proposers)
        self.costs = StepCosts(capacity.step_overhead_rows)
        self.waiting = Waiting()
        self.running: list[Sequence] = []  # oldest first
        self._shares: Counter[object] = Counter()  # running sequences, by request
        self.preemptions = 0
        self._step_tokens = capacity.step_tokens
        self._steps_since_resize = 0

    def add(self, sequence: Sequence) -> None:
        self.memory.classify(sequence)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot >= 0:
            self._release(sequence)
        self.waiting.discard(sequence)

    def next_batch(self) -> Batch:
        """Schedule the decodes, then chunks of prefill, then draft tokens."""
        memory = self.memory
        memory.snapshots.unfilled.clear()
        for sequence in [s for s in self.running if memory.room(s) < 0]:
            self._preempt(sequence)
        while self._should_make_way():
            self._preempt_one()
        for sequence in memory.outgrown(self.running):
            while sequence.slot >= 0 and not memory.grow(sequence, sequence.needed):
                self._preempt_one()

        budget = self._budget()
        decodes = _taking_turns([s for s in self.running if s.needed - s.computed == 1])
        counts = dict.fromkeys(decodes[:budget], 1)
        for sequence in counts:
            if sequence.needed // BLOCK > sequence.published:
                memory.publish(sequence, sequence.needed)
            memory.plan_chunk(sequence, sequence.computed, 1)
        prefills = [s for s in self.running if s.needed - s.computed > 1]
        counts |= self._prefill(prefills, budget - len(counts))
        drafts = self._propose(list(counts), budget - sum(counts.values()))
        return {s: s.chunk(count, drafts.get(s, ())) for s, count in counts.items()}

    def batch_after(self, in_flight: Batch) -> Batch:
        """Schedule the next step while one is still running, so that host and device overlap.

        It is empty if it would need that step's tokens, or a preemption, or if drafts pay better.
        """
        running = self.running
        if (
            not self._capacity.overlaps
            or self._speculates(len(running))
            or self._step_tokens < len(running)
            or not self.memory.can_grow(len(running))
            or self._should_make_way()
            or any(self.memory.room(s) < 1 for s in running)
            or not all(s in in_flight and s.can_run_ahead(in_flight[s]) for s in running)
        ):
            return {}
        batch: Batch = {}
        self.memory.snapshots.unfilled.clear()
        for sequence in running:
            if not sequence.has_one_token_left:
                if sequence.needed % BLOCK == 0:
                    self.memory.grow(sequence, sequence.needed + 1)
                    self.memory.publish(sequence, sequence.needed)
                self.memory.plan_chunk(sequence, sequence.needed, 1)
                batch[sequence] = sequence.pending_chunk()
        admitted = self._prefill([], self._budget() - len(batch))
        return batch | {sequence: sequence.chunk(count) for sequence, count in admitted.items()}

    def shrink(self, tokens: int) -> None:
        """Halve the token budget, after a step of `tokens` was too large for the runner."""
        self._step_tokens = max(1, tokens // 2)
        self._steps_since_resize = 0

    def abandon(self, chunks: list[Chunk]) -> None:
        """Take back chunks that were scheduled and did not run. The rest of the cache stays."""
        spoilt = {chunk.slot for chunk in chunks if self._capacity.has_state}
        unfilled = {block for chunk in chunks for block in chunk.blocks}
        self.memory.retract(unfilled)
        for sequence in self.running[::-1]:
            sequence.published = min(sequence.published, sequence.computed // BLOCK)
            computed = sequence.blocks[: sequence.computed // BLOCK]
            if sequence.slot in spoilt or unfilled.intersection(computed):
                self._preempt(sequence)

    def _budget(self) -> int:
        """Return the next step's token budget."""
        self._steps_since_resize += 1
        if self._steps_since_resize == _REGROW_STEPS:
            self._step_tokens = min(2 * self._step_tokens, self._capacity.step_tokens)
            self._steps_since_resize = 0
        is_shared = len(self.running) + len(self.waiting) > 1
        return min(self._step_tokens, self._capacity.shared_step_tokens if is_shared else 2**31)

    def _prefill(self, prefills: list[Sequence], budget: int) -> dict[Sequence, int]:
        """Share out tokens to the prefills under way, and then to newly admitted sequences.

        A prompt that would take all the rest of the step gives up half to much shorter ones.
        """
        counts: dict[Sequence, int] = {}

        def schedule(sequence: Sequence, most: int) -> int:
            left = sequence.needed - sequence.computed
            count = min(left, most) if self.memory.is_chunked(sequence) else left
            counts[sequence] = self.memory.plan_chunk(sequence, sequence.computed, count)
            # Published before they are filled, so that samples of a prompt share them at once.
            self.memory.publish(sequence, sequence.computed + counts[sequence])
            return counts[sequence]

        under_way = iter(prefills)
        while budget > 0 and (sequence := next(under_way, None) or self._admit_next()):
            left = sequence.needed - sequence.computed
            if left > budget:
                kept = budget - budget // 2
                for short in self._shortest(list(under_way), left // 2):
                    if budget > kept and (short.slot >= 0 or self._admit(short)):
                        budget -= schedule(short, budget - kept)
            budget -= schedule(sequence, max(1, budget))
        return counts

    def _shortest(self, prefills: list[Sequence], most: int) -> list[Sequence]:
        """Return the prefills with the fewest tokens left, counting requests not yet started."""
        left = {s: s.needed - s.computed for s in prefills}
        left |= {s: s.needed - BLOCK * len(self.memory.cached(s)) for s in self._newcomers()}
        short = (s for s in left if left[s] <= most and self.memory.is_chunked(s))
        return sorted(short, key=left.__getitem__)

    def _propose(self, sequences: list[Sequence], budget: int) -> dict[Sequence, list[int]]:
        """Choose draft tokens. They use only free blocks, and equal shares of the budget."""
        drafts: dict[Sequence, list[int]] = {}
        share = min(budget // max(1, len(sequences)), self._capacity.most_drafts)
        costs = self.costs if self._speculates(len(sequences)) else None
        rows = len(sequences)

        def reserve(sequence: Sequence, count: int) -> int:
            count = min(count, share, sequence.draft_room, self.memory.room(sequence))
            fits = count > 0 and self.memory.is_chunked(sequence)
            return count if fits and self.memory.grow(sequence, sequence.needed + count) else 0

        for proposer in self.proposers if share > 0 else ():
            undrafted = [s for s in sequences if s not in drafts] if drafts else sequences
            for sequence, proposal in proposer.propose(DraftBudget(undrafted, costs, reserve)):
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

    def _newcomers(self) -> Iterator[Sequence]:
        """Yield the next sequence of each request that has none running."""
        return (s for s in self.waiting.heads() if s.group not in self._shares)

    def _should_make_way(self) -> bool:
        """Whether preempting some requests' extra samples would let a newcomer start."""
        if not self.waiting or len(self._shares) == len(self.running):
            return False
        newcomers = list(self._newcomers())
        if not newcomers:
            return False
        oldest = {s.group: s for s in reversed(self.running)}
        extras = (s for s in self.running if s is not oldest[s.group])
        shortfall = self.memory.shortfall(newcomers[0])
        if shortfall and shortfall <= self.memory.freed_by(extras):
            return True
        fitting = (s for s in newcomers if not self.memory.shortfall(s))
        return any(islice(fitting, len(self.memory.free_slots), None))

    def _admit_next(self) -> Sequence | None:
        """Admit a sequence that fits, of the request that has the fewest running."""
        if not self.waiting or not self.memory.free_slots:
            return None
        under_way = (s for s in self.waiting.heads() if s.group in self._shares)
        cutoff = math.inf  # sequences that were submitted after this must wait
        for sequence in (
            *islice(self._newcomers(), _LOOKAHEAD),
            *sorted(under_way, key=lambda s: self._shares[s.group]),
        ):
            if sequence.submitted <= cutoff and self._admit(sequence):
                return sequence
            # Later sequences may pass one that waits for blocks, but never so many that it starves.
            later = (s for s in self.running if s.submitted >= sequence.submitted)
            if self.memory.shortfall(sequence) <= sum(len(s.blocks) for s in later):
                cutoff = min(cutoff, sequence.submitted)
        return None

    def _admit(self, sequence: Sequence) -> bool:
        if not self.memory.admit(sequence):
            return False
        self.waiting.discard(sequence)
        self.running.append(sequence)
        self._shares[sequence.group] += 1
        if sequence.started is None:
            sequence.started = time.perf_counter()
            sequence.cached = sequence.computed
        return True

    def _preempt_one(self) -> None:
        """Preempt the youngest sequence of the request that has the most running."""
        self.preemptions += 1
        self._preempt(max(reversed(self.running), key=lambda s: self._shares[s.group]))

    def _preempt(self, sequence: Sequence) -> None:
        """Put a sequence at the head of the queue. Its keys and values are computed again later."""
        self._release(sequence)
        self.memory.classify(sequence)
        self.waiting.put_back(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._shares[sequence.group] -= 1
        if not self._shares[sequence.group]:
            del self._shares[sequence.group]
        self.memory.release(sequence)
