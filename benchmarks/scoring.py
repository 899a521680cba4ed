"""Scoring speed: beside lm-evaluation-harness's own `hf` back end, and beside llama-perplexity."""

import argparse
import json
import random
import statistics
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from benchmarks.compare import add_common_flags
from benchmarks.llama import LlamaCpp
from benchmarks.overheads import seconds
from benchmarks.report import Figure, publish
from benchmarks.shapes import CACHE, checkpoint
from causeway import LLM
from causeway.evaluation import CausewayLM

CHUNK = 512
CHUNKS = 8


def last_words(lambada: list[str], round: int) -> list[tuple[str, str]]:
    parts = (text.rpartition(" ") for text in lambada[48 * round : 48 * (round + 1)])
    return [(context, f" {word}") for context, _, word in parts]


def four_way_choices(words: list[str], round: int) -> list[tuple[str, str]]:
    """Contexts of about 500 tokens, each with four endings of six words."""
    choose = random.Random(round)
    pairs = []
    for _ in range(3):
        start, *endings = (choose.randrange(len(words) - 400) for _ in range(5))
        context = " ".join(words[start : start + 400])
        pairs += [(context, " " + " ".join(words[at : at + 6])) for at in endings]
    return pairs


def race(
    work: str, unit: str, runs: dict[tuple[str, str], Callable[[int], float]], rounds: int
) -> Iterator[Figure]:
    """Round 0 picks each engine's best setting. Then those take turns."""
    trials = {key: run(0) for key, run in runs.items()}
    best = {key[0]: key for key in sorted(trials, key=trials.get)}
    chosen = [key for key in runs if key in best.values()]
    results = [[runs[key](n) for key in chosen] for n in range(1, rounds + 1)]
    for key, values in zip(chosen, zip(*results, strict=True), strict=True):
        yield Figure(work, unit, *key, statistics.median(values), list(values))


def through_harness(lm: object, batch: int | None, make: Callable, round: int) -> float:
    requests = [Instance("loglikelihood", {}, pair, 0) for pair in make(round)]
    lm.batch_size_per_gpu = batch
    return len(requests) / seconds(lambda: lm.loglikelihood(requests, disable_tqdm=True))


def perplexity_runs(args: argparse.Namespace, model: Path) -> dict[tuple[str, str], Callable]:
    """As llama-perplexity works: chunks of 512 tokens, with the second half of each scored."""
    llm = LLM(model, threads=args.threads)
    peer = LlamaCpp(args.llama_cpp)
    tokens = llm._service.vocabulary.encode(args.wikitext.read_text()[:200_000])

    def ours(round: int) -> float:
        starts = range(
            round * CHUNKS * CHUNK, (round + 1) * CHUNKS * CHUNK, CHUNK
        )  # none is cached
        contexts, texts = (
            [tokens[at + n : at + n + CHUNK // 2] for at in starts] for n in (0, CHUNK // 2)
        )
        return CHUNKS * CHUNK / seconds(lambda: llm.score(texts, context=contexts))

    def theirs(flash: str, round: int) -> float:
        """From its own report of a pass, which leaves out loading and tokenising."""
        gguf = peer.gguf(model, Path(args.model).name, "bf16")
        flags = (
            "-m",
            gguf,
            "-f",
            args.wikitext,
            "-c",
            CHUNK,
            "-b",
            4 * CHUNK,
            "--chunks",
            4,
            "-t",
            args.threads,
            "-fa",
            flash,
        )
        command = list(map(str, (peer.program("llama-perplexity"), *flags)))
        report = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
        return 4 * CHUNK / float(report.split(" seconds per pass")[0].split()[-1])

    peers = {
        ("llama-perplexity", f"flash attention {flash}"): partial(theirs, flash)
        for flash in ("on", "off")
    }
    return {("Causeway", "default"): ours, **peers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lambada", type=Path, help="LAMBADA's test set, as JSONL")
    parser.add_argument("wikitext", type=Path, help="WikiText-2's test set")
    add_common_flags(parser)
    parser.add_argument("--harness-model", default="openai-community/gpt2")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, default=CACHE / "scoring.json")
    args = parser.parse_args()

    passages = [json.loads(line)["text"] for line in args.lambada.read_text().splitlines()]
    works = {
        "LAMBADA": partial(last_words, passages),
        "four-way choices": partial(four_way_choices, args.wikitext.read_text().split()),
    }
    contenders = []
    for dtype in ("bfloat16", "float32"):
        contenders.append(
            (
                "Causeway",
                dtype,
                CausewayLM(args.harness_model, dtype=dtype, threads=args.threads),
                None,
            )
        )
        theirs = HFLM(args.harness_model, dtype=dtype, device="cpu")
        contenders += [("harness", f"{dtype}, batch {n}", theirs, n) for n in (1, 4, 16)]
    figures = []
    for work, make in works.items():
        runs = {
            (engine, name): partial(through_harness, lm, n, make)
            for engine, name, lm, n in contenders
        }
        figures += race(work, "requests/s", runs, args.rounds)
    if args.llama_cpp:
        figures += race(
            "WikiText-2", "tokens/s", perplexity_runs(args, checkpoint(args.model)), args.rounds
        )
    publish(
        figures, args.json, harness_model=args.harness_model, model=args.model, threads=args.threads
    )


if __name__ == "__main__":
    main()
