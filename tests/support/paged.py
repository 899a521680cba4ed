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

    def __init__(self, blocks=64, step_tokens=512, **traits):
        self.capacity = Capacity(100, blocks * BLOCK, blocks, step_tokens, 6, **traits)
        self.memory = {}
        self.tables = {}
        self.sampled = {}  # by slot and position
        self.steps = []

    def open(self, slot, params, tokens, blocks):
        assert slot not in self.tables
        self.tables[slot] = list(blocks)

    def close(self, slot):
        self.tables.pop(slot, None)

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
        asked = [(chunk.slot, length) for chunk in chunks for length, _ in chunk.asked()]
        self.sampled |= {place: successor(self._read(*place)) for place in asked}
        return FinishedStep([TokenOutput(self.sampled[place]) for place in asked])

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


def add(engine, prompt, new_tokens, group=None, **params):
    sequence = Sequence(
        prompt, SequenceParams(len(prompt), new_tokens, **params), Quiet(), group=group
    )
    engine.add(sequence)
    return sequence


def drain(engine):
    while engine.busy:
        engine.step()
    assert engine.scheduler.memory.free_blocks == engine.scheduler.memory.blocks
    assert not engine.runner.tables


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
