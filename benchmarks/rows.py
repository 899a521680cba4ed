"""The kinds of work that are timed. Each figure is wall-clock time, seen from outside."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.engines import Prompts, Running, Setting


def random_prompts(count: int, length: int, seed: int) -> Prompts:
    """New for each round, so that no engine's cache knows them, and the same for every engine."""
    generator = random.Random(seed)
    return [[generator.randrange(1000, 30_000) for _ in range(length)] for _ in range(count)]


def timed(engine: Running, prompts: Prompts, new_tokens: int, sampled: bool = True) -> float:
    began = time.perf_counter()
    made = engine.generate(prompts, new_tokens, sampled)
    seconds = time.perf_counter() - began
    if made != len(prompts) * new_tokens:
        raise RuntimeError(f"asked for {len(prompts) * new_tokens} tokens, but got {made}")
    return seconds


@dataclass(frozen=True)
class Row:
    title: str
    sequences: int
    prompt: int
    new_tokens: int
    warm: bool = False  # the prompt is in the engine's cache already
    fixed_prompt: Callable[[int], list[int]] | None = None  # real text, answered greedily
    unit: str = "tokens/s"

    @property
    def context(self) -> int:
        return -(-(self.prompt + self.new_tokens) // 256) * 256

    def measure(self, engine: Running, seed: int) -> float:
        prompts = random_prompts(self.sequences, self.prompt, seed)
        if self.fixed_prompt:
            prompts = [self.fixed_prompt(seed)]
        if self.warm:
            timed(engine, prompts, 1)
        counted = self.prompt if self.new_tokens == 1 else self.sequences * self.new_tokens
        return counted / timed(engine, prompts, self.new_tokens, sampled=not self.fixed_prompt)


ROWS = {
    "decode": Row("one sequence's decode", 1, 8, 128),
    "prompt": Row("a 512-token prompt", 1, 512, 1),
    "batch": Row("16 requests at once", 16, 8, 128),
}


def cold_start(setting: Setting) -> tuple[float, float]:
    """Seconds from a new process to a reply of 16 tokens, and its peak MiB after 128 more."""
    began = time.perf_counter()
    with setting.start(1, 2048) as engine:
        timed(engine, random_prompts(1, 32, seed=0), 16)
        seconds = time.perf_counter() - began
        timed(engine, random_prompts(1, 32, seed=1), 128)
        return seconds, engine.peak_memory() / 2**20
