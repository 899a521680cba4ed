"""Time Causeway and its peers on the same weights, tokens and threads, each at its best setting."""

import argparse
import statistics
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks import engines
from benchmarks.engines import LlamaCpp, Running, Setting
from benchmarks.report import LIMIT, Figure, publish
from benchmarks.roofline import Roofline
from benchmarks.rows import ROWS, Row, cold_start, random_prompts, timed
from benchmarks.shapes import CACHE, SHAPES, SMOLLM2, checkpoint
from causeway.base.machine import usable_cores
from causeway.runners.cpu.kernels import load_kernels


def _start(stack: ExitStack, setting: Setting, row: Row) -> Running:
    engine = stack.enter_context(setting.start(row.sequences, row.context))
    timed(engine, random_prompts(row.sequences, min(row.prompt, 64), seed=-1), 4)  # warms it up
    return engine


def _best(settings: list[Setting], row: Row) -> Setting:
    """By a short trial of each."""

    def trial(setting: Setting) -> float:
        with ExitStack() as stack:
            engine = _start(stack, setting, row)
            value = max(row.measure(engine, 1000 + n) for n in range(1 if row.is_long else 2))
        print(f"  {setting.engine}, {setting.name}: {value:.1f}", file=sys.stderr)
        return value

    return max(settings, key=trial) if len(settings) > 1 else settings[0]


def run_row(
    row: Row, contenders: list[list[Setting]], rounds: int, apart: bool
) -> Iterator[Figure]:
    print(row.title, file=sys.stderr)
    chosen = [_best(settings, row) for settings in contenders]
    for group in [[setting] for setting in chosen] if apart else [chosen]:
        with ExitStack() as stack:
            running = [_start(stack, setting, row) for setting in group]
            results = [[row.measure(engine, seed) for engine in running] for seed in range(rounds)]
        for setting, values in zip(group, zip(*results, strict=True), strict=True):
            median = statistics.median(values)
            yield Figure(row.title, "tokens/s", setting.engine, setting.name, median, list(values))


def run_cold(contenders: list[list[Setting]], rounds: int) -> Iterator[Figure]:
    """At each engine's first setting, which loads the weights as they are stored."""
    for setting, *_ in contenders:
        times, peaks = zip(*(cold_start(setting) for _ in range(rounds)), strict=True)
        for work, unit, values in (("cold start", "s", times), ("peak memory", "MiB", peaks)):
            median = statistics.median(values)
            yield Figure(work, unit, setting.engine, setting.name, median, list(values))


def contenders(args: argparse.Namespace, model: Path, row: Row | None) -> list[list[Setting]]:
    """Each engine's settings for a row, or for a cold start."""
    name = Path(args.model).name
    threads = args.threads
    lookup = bool(row and row.editing)
    quantize = row and row.quantize
    found = [engines.causeway(model, threads, speculate=lookup or not row, quantize=quantize)]
    if args.llama_cpp:
        kinds = [engines.QUANTIZED[quantize]] if quantize else args.llama_types
        peer = LlamaCpp(args.llama_cpp, args.llama_build)
        found.append(peer.settings(model, threads, name, kinds, args.llama_flash, lookup))
    if args.openvino and not quantize:
        found.append(engines.openvino(model, threads, args.openvino, name, lookup))
    if not (args.no_transformers or quantize or (row and row.is_long)):
        found.append(engines.transformers(model, threads))
    return found


def add_common_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=SMOLLM2, help=f"a model, or one of {', '.join(SHAPES)}")
    parser.add_argument("--llama-cpp", type=Path, help="a llama.cpp source folder, built")
    parser.add_argument("--threads", type=int, default=usable_cores())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_flags(parser)
    parser.add_argument("--rows", nargs="+", choices=[*ROWS, "cold"], default=[*ROWS, "cold"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--llama-build", default="build", help="the build folder inside it")
    parser.add_argument("--llama-types", nargs="+", default=["bf16", "f16"])
    parser.add_argument(
        "--openvino", type=Path, help="a Python that has OpenVINO GenAI and optimum"
    )
    parser.add_argument("--llama-flash", nargs="+", default=["on", "off"], help="flash attention")
    parser.add_argument("--no-transformers", action="store_true")
    parser.add_argument("--apart", action="store_true", help="one engine in memory at a time")
    parser.add_argument("--json", type=Path, default=CACHE / "compare.json")
    args = parser.parse_args()

    if not args.llama_cpp:
        print("llama.cpp is left out: docs/performance.md says how to add it", file=sys.stderr)
    model = checkpoint(args.model)
    roofline = Roofline.measure(args.threads)
    facts = {"model": args.model, "threads": args.threads, "kernels": load_kernels()[0]}
    facts |= {"GB/s": round(roofline.bandwidth / 1e9), "GFLOP/s": round(roofline.peak / 1e9)}
    figures: list[Figure] = []
    for key in args.rows:
        if key == "cold":
            figures += run_cold(contenders(args, model, None), args.rounds)
        elif not (row := ROWS[key]).editing or args.model == SMOLLM2:
            figures += run_row(row, contenders(args, model, row), args.rounds, args.apart)
            if not (row.editing or row.quantize):
                limit = roofline.limit(model, row)
                figures.append(Figure(row.title, "tokens/s", LIMIT, "", limit, []))
    publish(figures, args.json, **facts)


if __name__ == "__main__":
    main()
