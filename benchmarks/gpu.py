"""Causeway on a GPU beside transformers' `generate` and vLLM, with shares of the card's limits."""

import argparse
import contextlib
import importlib.util
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from benchmarks import launches
from benchmarks.engines import Setting, causeway, worker
from benchmarks.report import LIMIT, Figure, publish
from benchmarks.rows import Row, random_prompts, timed
from benchmarks.shapes import CACHE, checkpoint
from causeway.models.families import describe
from causeway.models.program import WeightSizes
from testbed.shapes import SHAPES

ONE = Row("one request", 1, 8, 128)
INT4 = Row("one request, int4", 1, 8, 128, quantize="int4")
PROMPT = Row("a 4,000-token prompt", 1, 4000, 1)
MANY = [Row(f"{count} requests at once", count, 8, 128) for count in (32, 256)]


@dataclass(frozen=True)
class Card:
    bandwidth: float  # bytes a second
    peak: float  # operations a second, in a large 16-bit product

    @classmethod
    def measure(cls, device: str) -> "Card":
        def best_seconds(work: Callable[[], torch.Tensor]) -> float:
            def once() -> float:
                began = time.perf_counter()
                float([work() for _ in range(8)][-1].flatten()[0])  # reading it waits for the GPU
                return (time.perf_counter() - began) / 8

            return min(once() for _ in range(4))

        side, dtype = (8192, torch.float16) if device == "cuda" else (512, torch.float32)
        square = torch.randn(side, side, device=device, dtype=dtype)
        long = square.repeat(8, 1)
        return cls(
            long.nbytes / best_seconds(long.sum),
            2 * side**3 / best_seconds(lambda: square @ square),
        )

    def limit(self, model: Path, row: Row) -> float:
        program = describe(json.loads((model / "config.json").read_text()))
        table = program.vocabulary * program.output.width
        multiplied = program.count_weights() + table
        if row.new_tokens == 1:
            return self.peak / (2 * (multiplied - table))
        unread = 0 if program.tied else table * (8.5 / 8 if row.quantize else 2)
        read = program.weight_bytes(WeightSizes.of(2, row.quantize)) - unread
        return row.sequences / max(
            read / self.bandwidth, row.sequences * 2 * multiplied / self.peak
        )


def measure(setting: Setting, rows: list[Row], rounds: int) -> list[Figure]:
    """One engine holds the GPU at a time."""
    figures = []
    with setting.start(256, 4096) as engine:
        for row in rows:
            timed(engine, random_prompts(row.sequences, row.prompt, seed=-1), 4)  # warms it up
            values = [row.measure(engine, seed) for seed in range(rounds)]
            print(f"{setting.engine}, {row.title}: {values}", flush=True)
            median = statistics.median(values)
            figures.append(
                Figure(row.title, "tokens/s", setting.engine, setting.name, median, values)
            )
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="qwen2.5-7b", help=f"a model, or one of {list(SHAPES)}")
    parser.add_argument("--device", default="cuda", help="cpu only tries this script")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--json", type=Path, default=CACHE / "gpu.json")
    args = parser.parse_args()
    launches.report()
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit("this machine has no GPU that torch can use, so nothing is timed")

    card = Card.measure(args.device)
    model = checkpoint(args.model)
    torch.cuda.empty_cache()
    ours = partial(causeway, model, 4, device=args.device, speculate=False)
    peer = partial(worker, sys.executable)
    generate = partial(peer, "transformers", model, 4, {"dtype": "bfloat16", "device": args.device})
    runs = [
        (ours()[0], [ONE, PROMPT, *MANY]),
        (ours(quantize="int4")[0], [INT4]),
        (Setting("transformers", "generate", generate), [ONE, PROMPT, MANY[0]]),
    ]
    if importlib.util.find_spec("vllm"):
        runs.append(
            (Setting("vLLM", "", partial(peer, "vllm", model, 4, {})), [ONE, PROMPT, *MANY])
        )
    rows = (ONE, INT4, PROMPT, *MANY)
    figures = [Figure(row.title, "tokens/s", LIMIT, "", card.limit(model, row), []) for row in rows]
    facts = {"model": args.model, "GB/s": round(card.bandwidth / 1e9)}
    facts["TFLOP/s"] = round(card.peak / 1e12, 1)
    with contextlib.suppress(AssertionError):  # torch was built without CUDA
        facts["GPU"] = torch.cuda.get_device_name()
    for setting, its_rows in runs:  # published after each, in case time runs out
        figures += measure(setting, its_rows, args.rounds)
        publish(figures, args.json, **facts)


if __name__ == "__main__":
    main()
