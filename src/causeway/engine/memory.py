"""What sequences remember, and how it is found again: slots, KV blocks, windows and snapshots.

The scheduler decides who runs, and asks this module whether there is room.
"""

import hashlib
import sys
from array import array
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable
from dataclasses import replace

from causeway.engine.partial_blocks import PartialBlocks
from causeway.engine.sequence import Ending, Sequence, StatePlan
from causeway.engine.snapshots import Snapshots, prompt_points
from causeway.engine.windows import Windows
from causeway.runners.base import BLOCK, CopiesBlocks, Runner, blocks_for
from causeway.runners.spans import chunk_end

_FINISHED = (Ending.END_TOKEN, Ending.STOPPED, Ending.LENGTH)


class Memory:
    def __init__(self, runner: Runner) -> None:
        self._capacity = capacity = runner.capacity
        self._close_slot = runner.close
        self._windows = Windows(capacity, runner.attach) if capacity.window_pages else None
        self.blocks = capacity.blocks
        self.free_slots = list(reversed(range(capacity.sequences)))
        self._ref_counts = [0] * self.blocks
        # Taken from the end and given back there, so memory is touched only as far as it is needed.
        self._empty = list(reversed(range(self.blocks)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unused, oldest first
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}
        self.snapshots = Snapshots(capacity.snapshots)
        self._partial = PartialBlocks()
        is_plain = not (capacity.has_state or capacity.window_pages)
        self._copier = runner if is_plain and isinstance(runner, CopiesBlocks) else None

    @property
    def free_blocks(self) -> int:
        return len(self._empty) + len(self._idle)

    def can_grow(self, sequences: int) -> bool:
        """Whether so many sequences can each be given one more block."""
        return sequences <= min(
            self.free_blocks, self._windows.free if self._windows else sequences
        )

    def outgrown(self, running: list[Sequence]) -> list[Sequence]:
        """Return the sequences that must `grow` before they can take another step."""
        windows = self._windows
        return [
            s
            for s in running
            if (windows and windows.hold(s, end := s.least_end(s.computed)) < end)
            or s.needed > len(s.blocks) * BLOCK
        ]

    def is_chunked(self, sequence: Sequence) -> bool:
        """Whether a sequence can be computed in chunks."""
        return self._capacity.pages_long or not sequence.params.is_long

    def room(self, sequence: Sequence) -> int:
        """Return how many tokens a sequence can gain before it must be computed again."""
        limit = self._capacity.short_length
        if limit is None or sequence.params.is_long:
            return sys.maxsize
        return limit - len(sequence.tokens)

    def classify(self, sequence: Sequence) -> None:
        """Mark a sequence that has outgrown its room as long. It must hold no blocks."""
        if self.room(sequence) < 0:
            sequence.params = replace(sequence.params, is_long=True)
            sequence.digests = []

    def cached(self, sequence: Sequence) -> list[int]:
        """Return the blocks that a sequence can start from."""
        found = self._matching(sequence)
        if self._capacity.has_state:
            while found and sequence.digests[len(found) - 1] not in self.snapshots:
                found.pop()
        return found[: self._windows.usable(found)] if self._windows else found

    def _shares(self, sequence: Sequence) -> bool:
        return self._capacity.reuses_prefixes and self.is_chunked(sequence)

    def _matching(self, sequence: Sequence) -> list[int]:
        found: list[int] = []
        # Logits are not cached, so a position whose logits are wanted must be computed again.
        for index in range(sequence.unanswered // BLOCK if self._shares(sequence) else 0):
            block = self._block_of.get(self._digest(sequence, index))
            if block is None:
                break
            found.append(block)
        return found

    def shortfall(self, sequence: Sequence) -> int:
        """Return how many more blocks must be free before a sequence can be admitted."""
        cached = self.cached(sequence)
        shared = sum(self._ref_counts[block] > 0 for block in cached)
        pages = self._windows.shortfall(sequence, cached) if self._windows else 0
        return max(0, blocks_for(sequence.needed) - shared - self.free_blocks, pages)

    def freed_by(self, sequences: Iterable[Sequence]) -> int:
        """Return how many blocks would be freed by releasing these sequences."""
        holders = Counter(block for sequence in sequences for block in sequence.blocks)
        return sum(count == self._ref_counts[block] for block, count in holders.items())

    def admit(self, sequence: Sequence) -> bool:
        """Give a sequence a slot and blocks for all its tokens, or give it nothing."""
        if not self.free_slots or self.shortfall(sequence):
            return False
        cached = self.cached(sequence)
        sequence.computed = len(cached) * BLOCK
        if self._capacity.has_state and not self._find_state(sequence):
            sequence.computed = 0
            return False
        sequence.slot = self.free_slots.pop()
        sequence.blocks = cached
        for block in sequence.blocks:
            self._ref_counts[block] += 1
            self._idle.pop(block, None)
        sequence.published = len(sequence.blocks)
        if self._windows:  # before any eviction can take the pages of its prefix
            self._windows.hold(sequence, sequence.computed)
        if not self.grow(sequence, sequence.needed):
            return False
        self._copy_partial_block(sequence)
        return True

    def _matches_tokens(self, sequence: Sequence) -> bool:
        is_wanted = sequence.is_of_job and not sequence.params.spans
        return is_wanted and self._copier is not None and self._shares(sequence)

    def _copy_partial_block(self, sequence: Sequence) -> None:
        """Start a sequence inside its first uncached block, if a cached one begins like that."""
        if self._copier and self._matches_tokens(sequence):
            start, index = sequence.computed, sequence.computed // BLOCK
            wanted = sequence.tokens[start : min(start + BLOCK, sequence.unanswered)]
            count, source = self._partial.find(self._digest(sequence, index - 1), wanted)
            if count:
                self._copier.copy_block(source, sequence.blocks[index])
                sequence.computed += count
                if source in self._idle:
                    self._idle.move_to_end(source)

    def _keep_partial_blocks(self, sequence: Sequence) -> None:
        """Only a sequence that ran to its end is sure that all its blocks were filled."""
        if sequence.ending in _FINISHED and self._matches_tokens(sequence):
            for index, start in enumerate(range(0, sequence.computed, BLOCK)):
                tokens = sequence.tokens[start : min(start + BLOCK, sequence.computed)]
                self._partial.add(self._digest(sequence, index - 1), tokens, sequence.blocks[index])

    def _find_state(self, sequence: Sequence) -> bool:
        """Choose the snapshot to start from. Return False if the next step has yet to take it."""
        digest = sequence.digests[sequence.computed // BLOCK - 1] if sequence.computed else None
        if digest in self.snapshots.unfilled:
            return False
        points = prompt_points(sequence, len(self._matching(sequence)))
        restored = self.snapshots.use(digest) if digest else None
        sequence.state = StatePlan(restored, sequence.computed, points)
        return True

    def plan_chunk(self, sequence: Sequence, start: int, count: int) -> int:
        """Return how many of `count` tokens a chunk can have."""
        spans = sequence.params.spans
        count = chunk_end(spans, start, start + count) - start
        if self._windows:
            count = chunk_end(spans, start, self._windows.hold(sequence, start + count)) - start
        state = sequence.state
        return self._plan_snapshot(sequence, state, start, count) if state else count

    def _plan_snapshot(self, sequence: Sequence, state: StatePlan, start: int, count: int) -> int:
        """Choose the snapshot that a chunk takes. Return `count`, cut short of any second one."""
        due = [point for point in state.points if state.committed <= point < start + count]
        # A reply may end at any time, so each of its blocks' snapshots replaces the one before.
        latest = (start + count - 1) // BLOCK * BLOCK
        is_of_reply = not due and latest >= max(state.committed, sequence.params.prompt_length)
        count = due[1] - start if due[1:] else count
        state.committed = start + count
        state.snapshot = None
        if (due or is_of_reply) and self._shares(sequence):
            position = latest if is_of_reply else due[0]
            digest = self._digest(sequence, position // BLOCK - 1)
            if is_of_reply and digest not in self.snapshots:
                self.snapshots.drop(state.of_reply)
                state.of_reply = digest
            if (number := self.snapshots.reserve(digest)) is not None:
                state.snapshot = (position, number)
        return count

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        missing = blocks_for(tokens) - len(sequence.blocks)
        if missing > self.free_blocks:
            return False
        for _ in range(missing):
            block = self._empty.pop() if self._empty else self._evict()
            self._ref_counts[block] = 1
            sequence.blocks.append(block)
        # A prompt gets its pages a chunk at a time.
        paged = sequence.least_end(sequence.computed) + tokens - sequence.needed
        return not self._windows or self._windows.hold(sequence, paged) == paged

    def publish(self, sequence: Sequence, tokens: int) -> None:
        """Put in the prefix cache the blocks that a sequence's first `tokens` fill."""
        while sequence.published < tokens // BLOCK and self._shares(sequence):
            digest = self._digest(sequence, sequence.published)
            known = self._block_of.get(digest)
            if known is not None and self._windows and known not in self._windows:
                self.retract([known])  # the new block has the sliding layers too
            if digest not in self._block_of:
                block = self._block_of[digest] = sequence.blocks[sequence.published]
                self._digest_of[block] = digest
            sequence.published += 1

    def retract(self, blocks: Collection[int]) -> None:
        """Take blocks out of the prefix cache, such as those that were never filled."""
        for block in blocks:
            self._forget(block)
            if block in self._idle:
                del self._idle[block]
                self._empty.append(self._emptied(block))

    def release(self, sequence: Sequence) -> None:
        if self._windows:
            self._windows.release(sequence)
        self._keep_partial_blocks(sequence)
        for block in reversed(sequence.blocks):  # so that a prefix is evicted last
            self._ref_counts[block] -= 1
            if self._ref_counts[block] == 0 and (
                block in self._digest_of or block in self._partial
            ):
                self._idle[block] = None
            elif self._ref_counts[block] == 0:
                self._empty.append(self._emptied(block))
        most_idle = self._capacity.idle_blocks
        while most_idle is not None and len(self._idle) > most_idle:
            self._empty.append(self._evict())
        self._close_slot(sequence.slot)
        self.free_slots.append(sequence.slot)
        sequence.slot = -1
        sequence.is_open = False
        sequence.blocks = []
        sequence.computed = 0

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        self._forget(block)
        return self._emptied(block)

    def _forget(self, block: int) -> None:
        self._partial.discard(block)
        if digest := self._digest_of.pop(block, None):
            del self._block_of[digest]

    def _emptied(self, block: int) -> int:
        if self._windows:
            self._windows.forget(block)
        return block

    @staticmethod
    def _digest(sequence: Sequence, index: int) -> bytes:
        """Hash the sequence's namespace, and every token and image up to the end of a block."""
        if index < 0:
            return hashlib.sha256(sequence.params.namespace).digest()
        digests = sequence.digests
        for next_index in range(len(digests), index + 1):
            before = Memory._digest(sequence, next_index - 1)
            tokens = array("i", sequence.tokens[next_index * BLOCK : (next_index + 1) * BLOCK])
            hashed = hashlib.blake2b(before + tokens.tobytes(), digest_size=16)
            for span in sequence.params.spans:
                if span.start // BLOCK == next_index:
                    hashed.update(b"%d %s" % (span.start, span.digest))
            digests.append(hashed.digest())
        return digests[index]
