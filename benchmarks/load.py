"""`causeway serve` beside llama-server, and beside Causeway in-process, on two-turn chats."""

import argparse
import asyncio
import json
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.client import events, post
from benchmarks.compare import add_common_flags
from benchmarks.llama import LlamaCpp
from benchmarks.report import Figure, publish, table
from benchmarks.shapes import CACHE, checkpoint
from causeway import LLM
from testbed.processes import http_server

SAMPLING = {"max_tokens": 128, "temperature": 0.7, "top_p": 0.9, "top_k": 50, "min_p": 0, "seed": 1}


async def over_http(url: str, chats: list[list[str]], clients: int) -> dict[tuple[str, str], float]:
    waits = []
    made = []
    pending = iter(chats)

    async def ask(messages: list[dict]) -> str:
        body = {"messages": messages, "stream": True, "stream_options": {"include_usage": True}}
        began = time.perf_counter()
        pieces = []
        async with post(url, "/v1/chat/completions", body | SAMPLING) as (status, reader):
            if status != 200:
                raise RuntimeError(f"status {status}: {await reader.read()}")
            async for chunk in events(reader):
                if chunk.get("usage"):
                    made.append(chunk["usage"]["completion_tokens"])
                if text := chunk["choices"] and chunk["choices"][0]["delta"].get("content"):
                    if not pieces:
                        waits.append((time.perf_counter() - began) * 1000)
                    pieces.append(text)
        return "".join(pieces)

    async def client() -> None:
        for turns in pending:
            messages = []
            for turn in turns:
                messages.append({"role": "user", "content": turn})
                messages.append({"role": "assistant", "content": await ask(messages)})

    began = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    return {
        ("speed", "tokens/s"): sum(made) / (time.perf_counter() - began),
        ("median first token", "ms"): np.median(waits),
        ("99th percentile", "ms"): np.percentile(waits, 99),
    }


def in_process(llm: LLM, chats: list[list[str]], clients: int) -> float:
    def converse(turns: list[str]) -> int:
        messages = []
        made = 0
        for turn in turns:
            reply = llm.chat([*messages, question := {"role": "user", "content": turn}], **SAMPLING)
            messages += [question, {"role": "assistant", "content": reply.text}]
            made += len(reply.tokens)
        return made

    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        return sum(threads.map(converse, chats)) / (time.perf_counter() - began)


def servers(args: argparse.Namespace, model: Path, clients: int) -> Iterator[tuple[str, tuple]]:
    yield "Causeway", (sys.executable, "-m", "causeway", "serve", model, "--threads", args.threads)
    if args.llama_cpp:
        peer = LlamaCpp(args.llama_cpp)
        gguf = peer.gguf(model, args.model, args.llama_type)
        for name, flags in (("llama-server", ()), ("llama-server with lookup", peer.lookups()[1])):
            yield name, peer.command(gguf, args.threads, ("-fa", "on", *flags), clients, 2048)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="MT-Bench's question.jsonl")
    add_common_flags(parser)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--llama-type", default="bf16", help="the one that `make bench` finds best")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--json", type=Path, default=CACHE / "load.json")
    args = parser.parse_args()

    model = checkpoint(args.model)
    figures = []
    every = [json.loads(line)["turns"] for line in args.questions.read_text().splitlines()]
    for clients in args.clients:
        count = min(len(every), max(8, 3 * clients))
        chats = [every[n * len(every) // count] for n in range(count)]  # across all the topics
        rounds: dict[tuple[str, str, str], list[float]] = defaultdict(list)
        for _ in range(args.rounds):  # each starts afresh, or its cache would hold the whole chat
            for engine, command in servers(args, model, clients):
                with http_server(*command) as (_, url):
                    asyncio.run(over_http(url, [["Hello"]], 1))
                    for (work, unit), value in asyncio.run(over_http(url, chats, clients)).items():
                        rounds[work, unit, engine].append(value)
            speed = in_process(LLM(model, threads=args.threads), chats, clients)
            rounds["speed", "tokens/s", "in-process"].append(speed)
        figures += [
            Figure(f"{clients} at once: {work}", unit, engine, "", np.median(values), values)
            for (work, unit, engine), values in rounds.items()
        ]
    served = [figure for figure in figures if figure.engine != "in-process"]
    publish(served, args.json, model=args.model, threads=args.threads)
    print("\n" + table([f for f in figures if "llama" not in f.engine and f.unit == "tokens/s"]))


if __name__ == "__main__":
    main()
