"""The KV cache of sliding layers, which need only a sequence's last few blocks.

It has fewer pages than there are blocks. A block has a page while it is inside some sequence's
window, and afterwards until the page is needed, so that the prefix cache can still use the block.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable

from causeway.engine.sequence import Sequence
from causeway.runners.base import BLOCK, Capacity, blocks_for, blocks_spanned

Attach = Callable[[list[int], list[int]], None]


class Windows:
    def __init__(self, capacity: Capacity, attach: Attach) -> None:
        self._capacity = capacity
        self._attach = attach
        self._empty = list(reversed(range(capacity.window_pages)))
        self._page_of: dict[int, int] = {}  # by block
        self._holders: Counter[int] = Counter()  # of each block that is inside a window
        self._idle: OrderedDict[int, None] = OrderedDict()  # the other blocks, oldest first

    def __contains__(self, block: int) -> bool:
        return block in self._page_of

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    def first_seen(self, position: int) -> int:
        """Return the index of the first block that a token at this position attends to."""
        return max(0, position + 1 - self._capacity.window) // BLOCK

    def usable(self, cached: list[int]) -> int:
        """Return how many of a prefix's blocks a sequence can start after."""
        longest = first_with_page = 0
        for count, block in enumerate(cached, 1):
            if block not in self:
                first_with_page = count
            elif first_with_page <= self.first_seen(count * BLOCK):
                longest = count
        return longest

    def shortfall(self, sequence: Sequence, cached: list[int]) -> int:
        """Return how many more pages must be free before a sequence has room for its window."""
        first = self.first_seen(len(cached) * BLOCK)
        wanted = min(blocks_for(sequence.needed) - first, blocks_spanned(self._capacity.window))
        wanted = max(wanted, blocks_for(sequence.least_end(len(cached) * BLOCK)) - first)
        return wanted - sum(block in self._holders for block in cached[first:]) - self.free

    def hold(self, sequence: Sequence, tokens: int) -> int:
        """Move a sequence's window on, to cover up to `tokens`. Return how many it does cover."""
        held, first = sequence.paged, self.first_seen(sequence.computed)
        self._let_go(sequence.blocks[held.start : min(first, held.stop)])
        end, added = max(first, held.stop), []
        for block in sequence.blocks[end : blocks_for(tokens)]:
            if block not in self:
                if not self.free:
                    break
                self._page_of[block] = self._empty.pop() if self._empty else self._evict()
                added.append(block)
            self._holders[block] += 1
            self._idle.pop(block, None)
            end += 1
        sequence.paged = range(first, end)
        if added:
            self._attach(added, [self._page_of[block] for block in added])
        return min(tokens, end * BLOCK)

    def release(self, sequence: Sequence) -> None:
        self._let_go(sequence.blocks[sequence.paged.start : sequence.paged.stop])
        sequence.paged = range(0)

    def forget(self, block: int) -> None:
        """Take the page from a block that nobody holds, as what it stored is no longer wanted."""
        if block in self._idle:
            del self._idle[block]
            self._empty.append(self._page_of.pop(block))

    def _let_go(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                self._idle[block] = None
        most_idle = self._capacity.idle_blocks
        while most_idle is not None and len(self._idle) > most_idle:
            self._empty.append(self._evict())

    def _evict(self) -> int:
        return self._page_of.pop(self._idle.popitem(last=False)[0])
