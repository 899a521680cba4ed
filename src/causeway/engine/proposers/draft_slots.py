"""Keeping a draft model's slots and KV cache in step with the sequences that it drafts for."""

from dataclasses import dataclass, replace
from itertools import takewhile
from weakref import WeakKeyDictionary

from causeway.base.prefixes import shared_length
from causeway.engine.sequence import Sequence
from causeway.runners.base import BLOCK, Chunk, Query, Runner, blocks_for

MOST_DRAFTS = 8  # for a sequence in one step


@dataclass
class _Slot:
    blocks: list[int]  # the sequence's own list, which it replaces when it is preempted
    tokens: list[int]  # that the draft has read. The last of them may be wrong guesses.
    checked: int  # how many of them are known to be the sequence's own


class DraftSlots:
    def __init__(self, runner: Runner, shares_cache: bool) -> None:
        self.runner = runner
        self._shares_cache = shares_cache
        self._slots: WeakKeyDictionary[Sequence, _Slot] = WeakKeyDictionary()
        self._digests: dict[int, bytes] = {}  # of the prefix that a block of its own cache holds

    def catch_up(self, sequence: Sequence) -> bool:
        """Whether the draft can go on from the sequence's newest token now.

        A draft that is far behind reads at most a step's tokens at each call.
        """
        capacity = self.runner.capacity
        tokens = sequence.tokens
        slot = self._slots.get(sequence)
        if len(tokens) + MOST_DRAFTS > capacity.context:
            return False
        if slot is None or slot.blocks is not sequence.blocks:
            slot = self._open(sequence, self._cached_length(sequence))
        self._keep_common(slot, tokens[slot.checked : -1])
        slot.checked = len(slot.tokens)
        unread = tokens[slot.checked :]
        if max(unread) >= capacity.vocabulary:
            return False
        if self._shares_cache:
            # Its own keys for these would replace the model's, which the next step does not redo.
            if len(unread) > 1:
                self._open(sequence, len(tokens) - 1)
            return True
        if len(unread) > MOST_DRAFTS:
            prefill = self._feed(sequence, unread[:-1][: capacity.step_tokens], samples=0)
            self.runner.launch([prefill]).collect()
            slot.checked = len(slot.tokens)
        full = slot.checked // BLOCK
        self._digests.update(zip(sequence.blocks[:full], sequence.digests, strict=False))
        return len(tokens) - slot.checked <= MOST_DRAFTS

    def chunk(self, sequence: Sequence, drafted: list[int], guesses: list[int]) -> Chunk:
        """Return a chunk that samples after the drafted tokens, and after each guess."""
        slot = self._slots[sequence]
        text = [*sequence.tokens[slot.checked :], *drafted]
        self._keep_common(slot, text[:-1])
        unread = text[len(slot.tokens) - slot.checked :]
        return self._feed(sequence, [*unread, *guesses], samples=len(guesses) + 1)

    @staticmethod
    def _keep_common(slot: _Slot, text: list[int]) -> None:
        """Forget the tokens that the draft model has read and that differ from `text`."""
        del slot.tokens[slot.checked + shared_length(slot.tokens[slot.checked :], text) :]

    def _feed(self, sequence: Sequence, tokens: list[int], samples: int) -> Chunk:
        slot = self._slots[sequence]
        start = len(slot.tokens)
        slot.tokens += tokens
        blocks = sequence.blocks[start // BLOCK : blocks_for(len(slot.tokens))]
        for block in blocks:
            self._digests.pop(block, None)
        # The newest token counts as a guess: only the model itself may commit it to a shared state.
        guessed = max(0, len(slot.tokens) - len(sequence.tokens) + 1)
        snapshot = sequence.snapshot if self._shares_cache else None
        queries = (Query(),) * samples
        return Chunk(sequence.slot, start, tuple(tokens), tuple(blocks), queries, guessed, snapshot)

    def _cached_length(self, sequence: Sequence) -> int:
        if self._shares_cache:
            return len(sequence.tokens) - 1
        if self.runner.capacity.has_state:  # it keeps no snapshots
            return 0
        pairs = zip(sequence.blocks, sequence.digests[: sequence.computed // BLOCK], strict=False)
        return BLOCK * sum(1 for _ in takewhile(lambda p: self._digests.get(p[0]) == p[1], pairs))

    def _open(self, sequence: Sequence, cached: int) -> _Slot:
        params = replace(sequence.params, alternatives=0, keep_logits=False, keep_hidden=False)
        if not self._shares_cache:  # another checkpoint has no adapters, and may have fewer tokens
            size = self.runner.capacity.vocabulary
            biases = {t: bias for t, bias in params.sampling.biases().items() if t < size}
            changes = {"logit_bias": biases, "suppress_tokens": [], "bad_words_ids": []}
            ends = frozenset(token for token in params.end_tokens if token < size)
            sampling = params.sampling.model_copy(update=changes)
            params = replace(params, sampling=sampling, end_tokens=ends, adapter=0, spans=())
        tokens = sequence.tokens[:cached]
        self.runner.open(sequence.slot, params, tokens, sequence.blocks)
        slot = self._slots[sequence] = _Slot(sequence.blocks, tokens, cached)
        return slot
