"""Questions about images: Causeway's server beside llama.cpp's, and beside transformers."""

import argparse
import base64
import io
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import numpy as np
from PIL import Image

from benchmarks.compare import add_common_flags
from benchmarks.engines import prepare
from benchmarks.llama import LlamaCpp
from benchmarks.report import Figure, publish
from benchmarks.shapes import CACHE, checkpoint
from testbed.processes import http_server

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
Ask = Callable[[list[list[dict]], int], int]  # (chats, new tokens) to a prompt's length


def chat(size: list[int], seed: int, question: str) -> list[dict]:
    noise = np.random.default_rng(seed).integers(256, size=(8, 8, 3), dtype=np.uint8)
    Image.fromarray(noise).resize(size).save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]


@contextmanager
def server(*command: object) -> Iterator[Ask]:
    with http_server(*command) as (_, url), httpx.Client(timeout=None) as client:

        def ask(chats: list[list[dict]], new_tokens: int) -> int:
            def one(messages: list[dict]) -> int:
                body = {"messages": messages, "max_tokens": new_tokens, "ignore_eos": True}
                reply = client.post(f"{url}/v1/chat/completions", json=body | {"temperature": 0})
                usage = reply.raise_for_status().json()["usage"]
                if usage["completion_tokens"] != new_tokens:
                    raise RuntimeError(f"asked for {new_tokens} tokens, but got {usage}")
                return usage["prompt_tokens"]

            with ThreadPoolExecutor(len(chats)) as threads:
                return max(threads.map(one, chats))

        yield ask


@contextmanager
def library(folder: Path, threads: int, dtype: str) -> Iterator[Ask]:
    import torch
    import transformers

    torch.set_num_threads(threads)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)

    def ask(chats: list[list[dict]], new_tokens: int) -> int:
        settings = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
        inputs = processor.apply_chat_template(chats, return_tensors="pt", **settings)
        model.generate(**inputs, min_new_tokens=new_tokens, max_new_tokens=new_tokens)
        return inputs["input_ids"].shape[1]

    yield ask


def measure(engines: dict[str, Ask], size: list[int], rounds: int) -> Iterator[Figure]:
    """The engines take turns at each question."""

    def seconds(seeds: Sequence[int], question: str, new_tokens: int) -> Iterator[float]:
        chats = [chat(size, seed, question) for seed in seeds]
        for engine, ask in engines.items():
            began = time.perf_counter()
            length = ask(chats, new_tokens)
            yield time.perf_counter() - began
            print(f"  {engine}: a prompt of {length} tokens", file=sys.stderr)

    list(seconds([0], "Hello.", 1))
    questions = ("Describe it.", "Which colours are there?")
    pairs = [[list(seconds([1 + n], one, 1)) for one in questions] for n in range(rounds)]
    first, second = zip(*pairs, strict=True)
    batch = [list(seconds(range(100, 108), questions[0], 128))]
    works = {"a first token": first, "a second question about the image": second}
    for work, times in (works | {"8 images, with 128 tokens each": batch}).items():
        for engine, own in zip(engines, zip(*times, strict=True), strict=True):
            yield Figure(work, "s", engine, "", statistics.median(own), list(own))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_flags(parser, SMOLVLM)
    parser.add_argument("--size", type=int, nargs=2, default=[800, 200], help="of each image")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtype", default="float32", help="of transformers")
    parser.add_argument("--json", type=Path, default=CACHE / "images.json")
    args = parser.parse_args()

    model, threads = checkpoint(args.model), args.threads
    engines = {
        "Causeway": server(sys.executable, "-m", "causeway", "serve", model, "--threads", threads),
        "transformers": library(model, threads, args.dtype),
    }
    if args.llama_cpp:
        peer, kind = LlamaCpp(args.llama_cpp), args.gguf[0]
        tower = CACHE / f"mmproj-{Path(args.model).name}-{kind}.gguf"
        convert = (sys.executable, peer.source / "convert_hf_to_gguf.py", model, "--mmproj")
        prepare(tower, *convert, "--outtype", kind, "--outfile", tower)
        flags = ("--mmproj", tower, "-fa", "on")
        command = peer.command(peer.gguf(model, args.model, kind), threads, flags, 8, 2048)
        engines[peer.name] = server(*command)
    with ExitStack() as stack:
        running = {name: stack.enter_context(engine) for name, engine in engines.items()}
        figures = list(measure(running, args.size, args.rounds))
    publish(figures, args.json, model=args.model, threads=threads, size=args.size)


if __name__ == "__main__":
    main()
