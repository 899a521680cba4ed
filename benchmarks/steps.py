"""Milliseconds for a step of one to sixteen rows, which decide what a draft token costs."""

import argparse
import statistics

from benchmarks.compare import add_common_flags
from benchmarks.overheads import seconds
from benchmarks.report import cpu_name
from benchmarks.shapes import HEADLINE, checkpoint
from causeway import LLM
from causeway.runners.base import Chunk, Query, SequenceParams

ROWS = (1, 2, 3, 4, 5, 6, 8, 16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_flags(parser, HEADLINE)
    parser.add_argument("--quantize")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    runner = LLM(
        checkpoint(args.model), threads=args.threads, quantize=args.quantize
    )._service.runner
    runner.open(0, SequenceParams(1, 99), [5] * 100, range(4))

    def step(rows: int) -> float:
        chunk = Chunk(0, 100, tuple(range(1000, 1000 + rows)), (3,), (Query(),) * rows)
        return seconds(lambda: runner.launch([chunk]).collect()) * 1000

    rounds = [list(map(step, ROWS)) for _ in range(args.rounds)]
    medians = list(map(statistics.median, zip(*rounds, strict=True)))
    print(cpu_name(), runner.description, sep="\n")
    for rows, median in zip(ROWS, medians, strict=True):
        print(f"{rows:>2} rows: {median:6.1f} ms, {median / medians[0]:.2f} times one")


if __name__ == "__main__":
    main()
