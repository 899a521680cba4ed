"""A runner that checks what the cache holds, for tests of the engine."""

from causeway.engine.sequence import Sequence
from causeway.runners.base import (
    BLOCK,
    PENDING,
    Capacity,
    FinishedStep,
    SequenceParams,
    TokenOutput,
)

POISON = 99


def successor(tokens):
    return hash(tuple(tokens)) % 3


class FailedStep:
    def collect(self):
        raise RuntimeError("poisoned")


class PagedRunner:
    """Stores tokens where keys would go, and predicts from what it reads back."""

    draft = None
    lost_a_key = False

    def __init__(self, blocks=64, step_tokens=512, **traits):
        self.capacity = Capacity(100, blocks * BLOCK, blocks, step_tokens, sequences=6, **traits)
        self.memory = {}
        self.pages = {}  # by block
        self.sliding = {}
        self.tables = {}
        self.sampled = {}  # by slot and position
        self.steps = []

    def open(self, slot, params, tokens, blocks):
        assert slot not in self.tables
        self.tables[slot] = list(blocks)

    def close(self, slot):
        self.tables.pop(slot, None)

    def attach(self, blocks, pages):
        assert all(0 <= page < self.capacity.window_pages for page in pages)
        self.pages.update(zip(blocks, pages, strict=True))

    def copy_block(self, source, target):
        self.memory |= {(target, at): self.memory.get((source, at)) for at in range(BLOCK)}

    def launch(self, chunks):
        if any(POISON in chunk.tokens for chunk in chunks):
            return FailedStep() if self.capacity.overlaps else FailedStep().collect()
        self.steps.append([len(chunk.tokens) for chunk in chunks])
        for chunk in chunks:
            table = self.tables[chunk.slot]
            table[chunk.start // BLOCK :] = chunk.blocks
            for at, token in enumerate(chunk.tokens, chunk.start):
                known = self.sampled.get((chunk.slot, at)) if token == PENDING else token
                self.memory[table[at // BLOCK], at % BLOCK] = known
                if self.capacity.window_pages:
                    self.sliding[self.pages[table[at // BLOCK]], at % BLOCK] = (at, known)
        for chunk in chunks if self.capacity.window_pages else ():
            self._check_window(chunk)
        asked = [(chunk.slot, length) for chunk in chunks for length, _ in chunk.asked()]
        self.sampled |= {place: successor(self._read(*place)) for place in asked}
        return FinishedStep([TokenOutput(self.sampled[place]) for place in asked])

    def _check_window(self, chunk):
        """A fault here would pass for a failed step, so it is kept for `drain`."""
        end, table = chunk.start + len(chunk.tokens), self.tables[chunk.slot]
        text = self._read(chunk.slot, end)
        for at in range(max(0, chunk.start + 1 - self.capacity.window), end):
            found = self.sliding.get((self.pages.get(table[at // BLOCK]), at % BLOCK))
            self.lost_a_key |= found != (at, text[at])

    def _read(self, slot, length):
        return [
            self.memory.get((self.tables[slot][at // BLOCK], at % BLOCK)) for at in range(length)
        ]


class Quiet:
    endings = 0

    def generated(self, output, last):
        return False

    def ended(self, sequence):
        self.endings += 1


def add(engine, prompt, new_tokens, group=None, is_of_job=False, **params):
    sequence = Sequence(
        prompt, SequenceParams(len(prompt), new_tokens, **params), Quiet(), group=group
    )
    sequence.is_of_job = is_of_job
    engine.add(sequence)
    return sequence


def drain(engine):
    while engine.busy:
        engine.step()
    assert engine.scheduler.memory.free_blocks == engine.scheduler.memory.blocks
    assert not engine.runner.tables
    assert not engine.runner.lost_a_key


def assert_right(sequence):
    tokens = sequence.tokens[: sequence.params.prompt_length]
    for _ in range(sequence.params.max_new_tokens):
        tokens.append(successor(tokens))
        if tokens[-1] in sequence.params.end_tokens:
            break
    assert sequence.tokens == tokens
    assert sequence.listener.endings == 1


def cached_of(engine, prompt):
    sequence = add(engine, [*prompt, 0], 1)
    drain(engine)
    assert_right(sequence)
    return sequence.cached // BLOCK


A, B, C = ([token] * BLOCK for token in (3, 4, 5))
