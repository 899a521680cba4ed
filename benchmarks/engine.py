"""The engine's own cost: a step of 256 sequences of 1,000 tokens, on a runner that does nothing."""

import itertools
import random
import statistics
import time

from benchmarks.report import cpu_name
from benchmarks.rows import random_prompts
from benchmarks.shapes import SMOLLM2
from causeway import LLM
from causeway.engine.engine import Engine
from causeway.runners.base import Capacity, FinishedStep, TokenOutput
from causeway.service.parameters import parse_parameters
from causeway.service.request import Request

SEQUENCES = 256
PROMPT = 500
LENGTH = 1000
CASES = {
    "no penalty": {},
    "frequency_penalty": {"frequency_penalty": 0.5},
    "repetition_penalty": {"repetition_penalty": 1.1},
}


class IdleRunner:
    draft = None
    capacity = Capacity(
        49_152, 8192, SEQUENCES * 40, 2048, sequences=SEQUENCES, step_overhead_rows=4
    )

    def __init__(self) -> None:
        tokens = random.Random(0).sample(range(1000, 30_000), 5003)
        self._outputs = itertools.cycle(list(map(TokenOutput, tokens)))

    def open(self, *_: object) -> None:
        pass

    def close(self, slot: int) -> None:
        pass

    def launch(self, chunks: list) -> FinishedStep:
        rows = sum(len(chunk.queries) for chunk in chunks)
        return FinishedStep(list(itertools.islice(self._outputs, rows)))


def step_milliseconds(llm: LLM, parameters: dict) -> float:
    """It includes decoding each token to text. A mean over 32 steps counts each new block once."""
    prompts = tuple(map(tuple, random_prompts(SEQUENCES, PROMPT, seed=0)))
    asked = parse_parameters({"max_new_tokens": 760, "temperature": 0.7, **parameters})
    sequences = llm._service.prepare(Request(prompts, asked)).sequences
    engine = Engine(IdleRunner())
    for sequence in sequences:
        engine.add(sequence)
    while len(sequences[-1].tokens) < LENGTH:
        engine.step()
    means = []
    for _ in range(5):
        began = time.perf_counter()
        for _ in range(32):
            engine.step()
        means.append((time.perf_counter() - began) / 32 * 1000)
    assert len(engine.scheduler.running) == SEQUENCES
    return statistics.median(means)


if __name__ == "__main__":
    print(cpu_name())
    llm = LLM(SMOLLM2)
    for name, parameters in CASES.items():
        print(f"{name}: {step_milliseconds(llm, parameters):.2f} ms a step")
