"""Causeway against itself: Python's share, speculation's cost, contention and scaling."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

from benchmarks.compare import add_common_flags
from benchmarks.engines import causeway
from benchmarks.report import cpu_name
from benchmarks.rows import random_prompts, timed
from benchmarks.shapes import checkpoint
from causeway import LLM
from testbed.processes import spawn

SAMPLED = {"temperature": 0.7, "top_p": 0.9, "eos_token_id": []}
STORY = [{"role": "user", "content": "Write a long story about a lighthouse."}]


def seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def python_share(model: Path, threads: int, sequences: int) -> float:
    """Of the whole call's time, that outside the kernels."""
    llm = LLM(model, threads=threads, speculate=False)
    inside = []
    runner = llm._service.runner

    def clocked(function: Callable) -> Callable:
        def call(*arguments: object) -> object:
            began = time.perf_counter()
            result = function(*arguments)
            inside.append(time.perf_counter() - began)
            return result

        return call

    runner._kernels = SimpleNamespace(output=clocked(runner._kernels.output))
    runner._model = SimpleNamespace(
        forward=clocked(runner._model.forward), logits=clocked(runner._model.logits)
    )
    prompts = random_prompts(sequences, 8, seed=0)
    whole = seconds(lambda: llm.generate(prompts, max_new_tokens=128, **SAMPLED))
    return 1 - sum(inside) / whole


def paired(first: Callable[[int], float], second: Callable[[int], float], rounds: int) -> float:
    """The median ratio of the first's time to the second's, taking turns to go first."""
    ratios = []
    for n in range(rounds):
        times = {call: call(n) for call in (first, second)[:: -1 if n % 2 else 1]}
        ratios.append(times[first] / times[second])
    return statistics.median(ratios)


def speculation_cost(model: Path, threads: int) -> float:
    """On sampled prose, which seldom repeats. One model serves both, so its memory is the same."""
    llm = LLM(model, threads=threads)
    scheduler = llm._service.engines.loops[0].engine.scheduler
    proposers = scheduler.proposers

    def story(speculating: bool) -> Callable[[int], float]:
        def tell(seed: int) -> float:
            scheduler.proposers = proposers if speculating else []
            return seconds(lambda: llm.chat(STORY, max_new_tokens=100, seed=seed, **SAMPLED))

        return tell

    return paired(story(True), story(False), rounds=20) - 1


def contention(model: Path, threads: int) -> dict[str, float]:
    """Decode speed as a share of the undisturbed speed."""
    usual, doubled = (LLM(model, threads=n, speculate=False) for n in (threads, 2 * threads))

    def decode(llm: LLM) -> Callable[[int], float]:
        return lambda n: seconds(
            lambda: llm.generate(random_prompts(1, 8, n), max_new_tokens=64, **SAMPLED)
        )

    def beside_a_neighbour(n: int) -> float:
        with spawn(
            sys.executable, "-c", "print(flush=True)\nwhile True: pass", stdout=subprocess.PIPE
        ) as busy:
            busy.stdout.readline()
            return decode(usual)(n)

    return {
        "twice the threads": paired(decode(usual), decode(doubled), 5),
        "a busy neighbour": paired(decode(usual), beside_a_neighbour, 5),
    }


def scaling(model: Path, threads: int, count: int, length: int, new_tokens: int) -> str:
    with causeway(model, threads)[0].start(count, length) as engine:
        timed(engine, random_prompts(1, 64, seed=1), 2)
        before = engine.peak_memory()
        took = timed(engine, random_prompts(count, length, seed=0), new_tokens)
        return f"{took:.2f} s, +{(engine.peak_memory() - before) / 2**20:.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_flags(parser)
    args = parser.parse_args()
    given = checkpoint(args.model), args.threads
    found = {
        "cpu": cpu_name(),
        **{f"Python's share, {n} at once": round(python_share(*given, n), 3) for n in (1, 32)},
        "speculation's cost": round(speculation_cost(*given), 3),
        **{name: round(share, 2) for name, share in contention(*given).items()},
        **{f"a prompt of {n}": scaling(*given, 1, n, 1) for n in (800, 8000)},
        **{f"{n} requests": scaling(*given, n, 8, 16) for n in (32, 320)},
    }
    print(json.dumps(found, indent=1))


if __name__ == "__main__":
    main()
