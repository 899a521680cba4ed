"""What quantising costs: KL divergence from float32, here and in llama.cpp's like formats."""

import argparse
import re
import subprocess
from pathlib import Path

import numpy as np

from benchmarks.compare import add_common_flags
from benchmarks.llama import QUANTIZED, WITH_IMPORTANCE, LlamaCpp
from benchmarks.report import Figure, publish
from benchmarks.shapes import CACHE, checkpoint
from causeway import LikelihoodHandler

CHUNK = 512  # tokens. As in llama-perplexity, only the second half of each is judged.


def logprobs(handler: LikelihoodHandler, tokens: list[int]) -> np.ndarray:
    logits = handler({"inputs": tokens})[0][0, CHUNK // 2 : -1].astype(np.float64)
    logits -= logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def ours(model: Path, text: str, chunks: int, formats: list[str]) -> dict[str, float]:
    exact = LikelihoodHandler(model, dtype="float32")
    tokens = exact._service.vocabulary.encode(text)
    handlers = {
        name: LikelihoodHandler(model, quantize=name if name in QUANTIZED else None)
        for name in formats
    }
    totals = dict.fromkeys(handlers, 0.0)
    for start in range(0, chunks * CHUNK, CHUNK):
        truth = logprobs(exact, tokens[start : start + CHUNK])
        for name, handler in handlers.items():
            gaps = truth - logprobs(handler, tokens[start : start + CHUNK])
            totals[name] += (np.exp(truth) * gaps).sum(1).mean() / chunks
    return totals


def theirs(args: argparse.Namespace, model: Path) -> dict[str, float]:
    peer = LlamaCpp(args.llama_cpp)
    base = CACHE / "kl-base.bin"

    def perplexity(kind: str, *more: object) -> str:
        gguf = peer.gguf(model, args.model, kind)
        flags = (
            "-m",
            gguf,
            "-f",
            args.text,
            "-c",
            CHUNK,
            "--chunks",
            args.chunks,
            "-t",
            args.threads,
        )
        command = (peer.program("llama-perplexity"), *flags, "--kl-divergence-base", base, *more)
        return subprocess.check_output(list(map(str, command)), stderr=subprocess.STDOUT, text=True)

    perplexity(args.reference)
    kinds = [kind for several in QUANTIZED.values() for kind in several] + [WITH_IMPORTANCE]
    peer.with_importance(model, args.model, args.text, args.chunks)
    reports = {kind: perplexity(kind, "--kl-divergence") for kind in kinds}
    return {
        name: float(re.search(r"Mean\s+KLD:\s+(\S+)", text)[1]) for name, text in reports.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="WikiText-2's test set")
    add_common_flags(parser)
    parser.add_argument("--chunks", type=int, default=10)
    parser.add_argument("--reference", default="f32", help="the peer's; f16 is quicker")
    parser.add_argument("--formats", nargs="+", default=[*QUANTIZED, "default"], help="of ours")
    parser.add_argument("--json", type=Path, default=CACHE / "quality.json")
    args = parser.parse_args()

    model = checkpoint(args.model)
    results = {"Causeway": ours(model, args.text.read_text(), args.chunks, args.formats)}
    if args.llama_cpp:
        results["llama.cpp"] = theirs(args, model)
    figures = [
        Figure(name, "nats", engine, "", value, [value])
        for engine, values in results.items()
        for name, value in values.items()
    ]
    publish(figures, args.json, model=args.model, chunks=args.chunks)


if __name__ == "__main__":
    main()
