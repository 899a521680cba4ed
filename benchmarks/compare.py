"""Time Causeway and its peers on the same weights, tokens and threads, each at its best setting."""

import argparse
import re
import statistics
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from benchmarks import engines
from benchmarks.engines import Running, Setting
from benchmarks.llama import QUANTIZED, IkLlamaCpp, LlamaCpp
from benchmarks.report import LIMIT, Figure, publish, save
from benchmarks.roofline import Roofline
from benchmarks.rows import ROWS, Row, cold_start, random_prompts, sustained_memory, timed
from benchmarks.shapes import CACHE, HEADLINE, SMOLLM2, checkpoint
from causeway.base.machine import usable_cores
from causeway.runners.cpu.kernels import load_kernels
from testbed.shapes import SHAPES


def start(stack: ExitStack, setting: Setting, row: Row) -> Running:
    engine = stack.enter_context(setting.start(row.sequences, row.context))
    timed(engine, random_prompts(row.sequences, min(row.prompt, 64), seed=-1), 4)  # warms it up
    engine.wait_until_idle()
    return engine


def best(settings: list[Setting], row: Row) -> Setting:
    """By a short trial of each."""
    brief = replace(row, new_tokens=min(row.new_tokens, 24)) if not row.editing else row

    def trial(setting: Setting) -> float:
        with ExitStack() as stack:
            engine = start(stack, setting, row)
            value = max(brief.measure(engine, 1000 + n) for n in range(1 if row.is_long else 2))
        print(f"  {setting.engine}, {setting.name}: {value:.2f}", file=sys.stderr)
        return value

    return max(settings, key=trial) if len(settings) > 1 else settings[0]


def run_row(
    row: Row, contenders: list[list[Setting]], rounds: int, apart: bool
) -> Iterator[Figure]:
    print(row.title, file=sys.stderr)
    winners = [best(settings, row) for settings in contenders]
    for group in [[setting] for setting in winners] if apart else [winners]:
        with ExitStack() as stack:
            running = [start(stack, setting, row) for setting in group]
            results = [[row.measure(engine, seed) for engine in running] for seed in range(rounds)]
        for setting, values in zip(group, zip(*results, strict=True), strict=True):
            median = statistics.median(values)
            yield Figure(row.title, "tokens/s", setting.engine, setting.name, median, list(values))


def run_cold(contenders: list[list[Setting]], rounds: int) -> Iterator[Figure]:
    """At each engine's first setting."""
    for setting, *_ in contenders:
        times = [cold_start(setting) for _ in range(rounds)]
        yield Figure(
            "cold start", "s", setting.engine, setting.name, statistics.median(times), times
        )


def run_memory(contenders: list[list[Setting]]) -> Iterator[Figure]:
    for setting, *_ in contenders:
        peak = sustained_memory(setting)
        yield Figure("peak memory in use", "MiB", setting.engine, setting.name, peak, [peak])


def llama_peers(args: argparse.Namespace) -> list[LlamaCpp]:
    peers = [LlamaCpp(args.llama_cpp), IkLlamaCpp(args.ik_llama_cpp, args.llama_cpp)]
    return [peer for peer in peers if peer.source]


def chosen(args: argparse.Namespace, engines: list[list[Setting]]) -> list[list[Setting]]:
    """The peers' settings that `--settings` leaves."""
    kept = ([s for s in one if re.search(args.settings, f"{s.engine} {s.name}")] for one in engines)
    return list(filter(None, kept))


def contenders(args: argparse.Namespace, model: Path, row: Row | None) -> list[list[Setting]]:
    """Each engine's settings for a row, or for a cold start."""
    threads = args.threads
    lookup = bool(row and row.editing)
    quantize = row and row.quantize
    options = {"speculate": lookup or not row, "quantize": quantize}
    peers = []
    for peer in llama_peers(args):
        kinds = QUANTIZED.get(quantize, args.gguf)
        ggufs = [peer.gguf(model, args.model, kind) for kind in kinds]
        peers.append(peer.settings(ggufs, threads, peer.lookups() if lookup else [()]))
    if args.openvino and not quantize:
        peers.append(engines.openvino(model, threads, args.openvino, Path(args.model).name, lookup))
    if not (args.no_transformers or quantize or (row and row.is_long)):
        peers.append(engines.transformers(model, threads))
    if args.baseline:
        peers.append(engines.baseline(args.baseline, model, threads, **options))
    ours = (engines.causeway(model, threads, runner=one, **options) for one in args.runners)
    return [*ours, *chosen(args, peers)]


def add_common_flags(parser: argparse.ArgumentParser, model: str = SMOLLM2) -> None:
    parser.add_argument("--model", default=model, help=f"a model, or one of {', '.join(SHAPES)}")
    parser.add_argument("--llama-cpp", type=Path, help="a llama.cpp source folder, built")
    parser.add_argument("--ik-llama-cpp", type=Path, help="an ik_llama.cpp source folder, built")
    parser.add_argument("--settings", default="", help="try only peers' settings that match this")
    parser.add_argument("--gguf", nargs="+", default=["f16", "bf16"], help="the peers' formats")
    parser.add_argument("--threads", type=int, default=usable_cores())


def main() -> None:
    every_row = [*ROWS, "cold", "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_flags(parser, HEADLINE)
    parser.add_argument("--rows", nargs="+", choices=every_row, default=every_row)
    parser.add_argument("--runners", nargs="+", choices=["auto", "torch"], default=["auto"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--new-tokens", type=int, help="in place of a decode's 128")
    parser.add_argument("--openvino", type=Path, help="a Python with OpenVINO GenAI and optimum")
    parser.add_argument("--baseline", type=Path, help="a Python with another version of Causeway")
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
        elif key == "memory":
            figures += run_memory(contenders(args, model, None))
        elif not (row := ROWS[key]).editing or "SmolLM2" in args.model:
            if args.new_tokens and row.new_tokens == 128:
                row = replace(row, new_tokens=args.new_tokens)
            figures += run_row(row, contenders(args, model, row), args.rounds, args.apart)
            if limit := roofline.limit(model, row):
                figures.append(Figure(row.title, "tokens/s", LIMIT, "", limit, []))
        save(figures, args.json, **facts)  # so that a fault in a later row loses none
    publish(figures, args.json, **facts)


if __name__ == "__main__":
    main()
