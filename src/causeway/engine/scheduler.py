"""Which sequences run in the next step, and with how many tokens each."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from causeway.engine.blocks import BlockPool
from causeway.engine.costs import StepCosts
from causeway.engine.proposers.base import Offer, Proposer
from causeway.engine.sequence import Sequence
from causeway.engine.waiting import Waiting
from causeway.runners.base import BLOCK, Capacity, Chunk

Batch = dict[Sequence, Chunk]

_REGROW_STEPS = 500  # after which a token budget that was halved is doubled
_LOOKAHEAD = 32  # waiting requests that are searched for one that fits the free blocks


class Scheduler:
    """Requests get equal shares of the slots, and otherwise are served in the order they came.

    The oldest sequence is never preempted, so every one finishes.
    """

    def __init__(
        self, capacity: Capacity, proposers: Iterable[Proposer], close_slot: Callable[[int], None]
    ) -> None:
        self._capacity = capacity
        self.proposers = list(proposers)
        self.costs = StepCosts(capacity.step_overhead_rows)
        self._close_slot = close_slot
        self._free_slots = list(reversed(range(capacity.sequences)))
        self.blocks = BlockPool(capacity.blocks, capacity.idle_blocks)
        self.waiting = Waiting()
        self.running: list[Sequence] = []  # oldest first
        self._shares: Counter[object] = Counter()  # running sequences, by request
        self.preemptions = 0
        self._step_tokens = capacity.step_tokens
        self._steps_since_resize = 0

    def add(self, sequence: Sequence) -> None:
        if self._short_room(sequence) < 0:
            sequence.lengthen_rope()
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot >= 0:
            self._release(sequence)
        self.waiting.discard(sequence)

    def next_batch(self) -> Batch:
        if self._capacity.short_rope_length is not None:
            for sequence in [s for s in self.running if self._short_room(s) < 0]:
                self._preempt(sequence)
        while self._should_make_way():
            self._preempt_one()
        for sequence in [s for s in self.running if s.needed > len(s.blocks) * BLOCK]:
            while sequence.slot >= 0 and not self.blocks.grow(sequence, sequence.needed):
                self._preempt_one()

        budget = self._budget()
        decodes = [s for s in self.running if s.needed - s.computed == 1]
        counts = dict.fromkeys(decodes[:budget], 1)
        for sequence in counts:
            if sequence.needed // BLOCK > sequence.published:
                self._publish(sequence, sequence.needed)
        prefills = [s for s in self.running if s.needed - s.computed > 1]
        counts |= self._prefill(prefills, budget - len(counts))
        drafts = self._propose(list(counts), budget - sum(counts.values()))
        return {s: s.chunk(count, drafts.get(s, ())) for s, count in counts.items()}

    def batch_after(self, in_flight: Batch) -> Batch:
        """The step after one that is still running, if it does not depend on that one's tokens.

        Empty otherwise, and where draft tokens pay better. It preempts no sequence.
        """
        running = self.running
        budget = self._step_tokens
        if (
            not self._capacity.overlaps
            or self._speculates(len(running))
            or min(self.blocks.free, budget) < len(running)
            or self._should_make_way()
            or any(self._short_room(s) < 1 for s in running)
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
        admitted = self._prefill([], self._budget() - len(batch))
        return batch | {sequence: sequence.chunk(count) for sequence, count in admitted.items()}

    def shrink(self, tokens: int) -> None:
        """A step of that many tokens was too large for the runner."""
        self._step_tokens = max(1, tokens // 2)
        self._steps_since_resize = 0

    def start_over(self) -> None:
        """Forget the cache, which a step that failed has left half written."""
        for sequence in self.running[::-1]:
            self._preempt(sequence)
        self.blocks = BlockPool(self.blocks.size, self._capacity.idle_blocks)

    def _budget(self) -> int:
        """The next step's, in tokens."""
        self._steps_since_resize += 1
        if self._steps_since_resize == _REGROW_STEPS:
            self._step_tokens = min(2 * self._step_tokens, self._capacity.step_tokens)
            self._steps_since_resize = 0
        return self._step_tokens

    def _prefill(self, prefills: list[Sequence], budget: int) -> dict[Sequence, int]:
        """Tokens for the prefills under way, and then for sequences that it admits.

        A prompt that would take all the rest of the step gives up half to much shorter ones.
        """
        counts: dict[Sequence, int] = {}

        def schedule(sequence: Sequence, most: int) -> int:
            left = sequence.needed - sequence.computed
            counts[sequence] = min(left, most) if self._is_paged(sequence) else left
            # Published before they are filled, so that samples of a prompt share them at once.
            self._publish(sequence, sequence.computed + counts[sequence])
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
        """Of those and of the requests with nothing running, by the tokens left to compute."""
        left = {s: s.needed - s.computed for s in prefills}
        left |= {s: s.needed - BLOCK * len(self.blocks.cached(s)) for s in self._newcomers()}
        return sorted(
            (s for s in left if left[s] <= most and self._is_paged(s)), key=left.__getitem__
        )

    def _publish(self, sequence: Sequence, end: int) -> None:
        if end // BLOCK > sequence.published and self._is_paged(sequence):
            self.blocks.publish(sequence, end)

    def _propose(self, sequences: list[Sequence], budget: int) -> dict[Sequence, list[int]]:
        """Draft tokens use only free blocks, and at most an equal share of the token budget."""
        drafts: dict[Sequence, list[int]] = {}
        share = budget // max(1, len(sequences))
        costs = self.costs if self._speculates(len(sequences)) else None
        rows = len(sequences)

        def reserve(sequence: Sequence, count: int) -> int:
            count = min(count, share, sequence.draft_room, self._short_room(sequence))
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

    def _short_room(self, sequence: Sequence) -> int:
        """Tokens that it can gain before LongRoPE's frequencies change for it."""
        limit = self._capacity.short_rope_length
        is_settled = limit is None or sequence.rules.long_rope
        return sys.maxsize if is_settled else (limit or 0) - len(sequence.tokens)

    def _is_paged(self, sequence: Sequence) -> bool:
        limit = self._capacity.paged_length
        return limit is None or sequence.needed <= limit

    def _newcomers(self) -> Iterator[Sequence]:
        return (s for s in self.waiting.heads() if s.group not in self._shares)

    def _should_make_way(self) -> bool:
        """Whether a request with nothing running has no room, while another has several slots."""
        if not self.waiting or len(self._shares) == len(self.running):
            return False
        newcomers = list(self._newcomers())
        return len(newcomers) > len(self._free_slots) or any(map(self._shortfall, newcomers[:1]))

    def _shortfall(self, sequence: Sequence) -> int:
        return self.blocks.shortfall(sequence, reuse=self._is_paged(sequence))

    def _admit_next(self) -> Sequence | None:
        """From the request that has the fewest running."""
        if not self.waiting or not self._free_slots:
            return None
        candidates = list(islice(self._newcomers(), _LOOKAHEAD)) or [
            min(self.waiting.heads(), key=lambda s: self._shares[s.group])
        ]
        for sequence in candidates:
            shortfall = self._shortfall(sequence)
            if not shortfall and self._admit(sequence):
                return sequence
            # Once only later sequences are in its way, no more may pass, so it does not starve.
            if shortfall <= self._blocks_held_after(sequence):
                break
        return None

    def _blocks_held_after(self, sequence: Sequence) -> int:
        """By the running sequences that came later than this one."""
        return sum(len(s.blocks) for s in self.running if s.submitted >= sequence.submitted)

    def _admit(self, sequence: Sequence) -> bool:
        if not self._free_slots or not self.blocks.admit(sequence, reuse=self._is_paged(sequence)):
            return False
        self.waiting.discard(sequence)
        self.running.append(sequence)
        self._shares[sequence.group] += 1
        sequence.slot = self._free_slots.pop()
        if sequence.started is None:
            sequence.started = time.perf_counter()
            sequence.cached = sequence.computed
        return True

    def _preempt_one(self) -> None:
        """The youngest sequence of the request that has the most running."""
        self.preemptions += 1
        self._preempt(max(reversed(self.running), key=lambda s: self._shares[s.group]))

    def _preempt(self, sequence: Sequence) -> None:
        """It goes to the head of the queue, and its keys and values are computed again later."""
        self._release(sequence)
        if self._short_room(sequence) < 0:
            sequence.lengthen_rope()
        self.waiting.put_back(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._shares[sequence.group] -= 1
        if not self._shares[sequence.group]:
            del self._shares[sequence.group]
        self.blocks.release(sequence)
        self._close_slot(sequence.slot)
        self._free_slots.append(sequence.slot)
        sequence.slot = -1
        sequence.is_open = False
