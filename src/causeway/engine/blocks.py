"""The blocks of the KV cache, and the prefix cache, which finds a block by the tokens up to it."""

import hashlib
from array import array
from collections import OrderedDict

from causeway.engine.sequence import Sequence
from causeway.runners.base import BLOCK, blocks_for


class BlockPool:
    def __init__(self, size: int, most_idle: int | None = None) -> None:
        self.size = size
        self._most_idle = size if most_idle is None else most_idle
        self._ref_counts = [0] * size
        # Taken from the end and given back there, so memory is touched only as far as it is needed.
        self._empty = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unused, oldest first
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def used(self) -> int:
        return self.size - self.free

    def cached(self, sequence: Sequence) -> list[int]:
        """The blocks that hold the start of a sequence already."""
        found: list[int] = []
        # Logits are not cached, so a position whose logits are wanted must be computed again.
        for index in range(sequence.unanswered // BLOCK):
            block = self._block_of.get(self._digest(sequence, index))
            if block is None:
                break
            found.append(block)
        return found

    def shortfall(self, sequence: Sequence, reuse: bool) -> int:
        """How many more blocks must be free before it can be admitted."""
        shared = sum(self._ref_counts[block] > 0 for block in self.cached(sequence)) if reuse else 0
        return max(0, blocks_for(sequence.needed) - shared - self.free)

    def admit(self, sequence: Sequence, reuse: bool) -> bool:
        """Give a sequence blocks for all its tokens, cached ones first, or give it none."""
        if self.shortfall(sequence, reuse):
            return False
        found = self.cached(sequence) if reuse else []
        for block in found:
            self._ref_counts[block] += 1
            self._idle.pop(block, None)
        sequence.blocks = found
        sequence.computed = len(found) * BLOCK
        sequence.published = len(found)
        return self.grow(sequence, sequence.needed)

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        missing = blocks_for(tokens) - len(sequence.blocks)
        if missing > self.free:
            return False
        for _ in range(missing):
            block = self._empty.pop() if self._empty else self._evict()
            self._ref_counts[block] = 1
            sequence.blocks.append(block)
        return True

    def publish(self, sequence: Sequence, tokens: int) -> None:
        """Offer to others the blocks that a sequence's first `tokens` fill."""
        for index in range(sequence.published, tokens // BLOCK):
            sequence.published = index + 1
            digest = self._digest(sequence, index)
            if digest not in self._block_of:
                self._block_of[digest] = sequence.blocks[index]
                self._digest_of[sequence.blocks[index]] = digest

    def release(self, sequence: Sequence) -> None:
        for block in reversed(sequence.blocks):  # so that a prefix is evicted last
            self._ref_counts[block] -= 1
            if self._ref_counts[block] == 0:
                if block in self._digest_of:
                    self._idle[block] = None
                else:
                    self._empty.append(block)
        while len(self._idle) > self._most_idle:
            self._empty.append(self._evict())
        sequence.blocks = []
        sequence.computed = 0

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._block_of[self._digest_of.pop(block)]
        return block

    @staticmethod
    def _digest(sequence: Sequence, index: int) -> bytes:
        """Hash the adapter, the kind of RoPE, the salt and every token up to a block's end."""
        digests = sequence.digests
        for next_index in range(len(digests), index + 1):
            rules = sequence.rules
            namespace = (rules.adapter, rules.long_rope, rules.cache_salt)
            before = digests[-1] if digests else hashlib.sha256(ascii(namespace).encode()).digest()
            tokens = array("i", sequence.tokens[next_index * BLOCK : (next_index + 1) * BLOCK])
            digests.append(hashlib.blake2b(before + tokens.tobytes(), digest_size=16).digest())
        return digests[index]
