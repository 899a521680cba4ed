"""Overload a server on loopback, with some clients misbehaving, and check every good reply."""

import argparse
import asyncio
import json
import random
import sys
import time
from collections import Counter
from itertools import pairwise

import httpx
import psutil

from benchmarks.careless import CROWDS, beside
from benchmarks.client import events, post
from benchmarks.engines import peak_memory
from benchmarks.hostile import hostile_requests
from benchmarks.shapes import SMOLLM2, checkpoint
from causeway import LLM
from testbed.processes import http_server

TOPICS = ["rivers", "trains", "bread", "owls", "chess", "rain", "glass", "maps"]
MALFORMED = [b"{", b"[" * 5000, {"prompt": [-1]}, {"prompt": "a", "top_p": 9}, {"prompt": "\ud83d"}]
MEMORY_SLACK = 256 * 2**20  # the allocator keeps some of what large bodies took
HOSTILE_EVERY = 50


def good_bodies(count: int) -> list[dict]:
    choose = random.Random(0)
    return [
        {
            "prompt": f"Notes on {choose.choice(TOPICS)}. " * choose.randint(1, 7),
            "max_tokens": choose.randint(1, 16),
            "seed": seed,
            "temperature": choose.choice([0, 1]),
            "top_k": 50,
        }
        for seed in range(count)
    ]


async def one_request(url: str, number: int, expected: list[tuple[dict, str]]) -> str:
    """What became of it. Any outcome that starts with "wrong" fails the run."""
    choose = random.Random(number)
    (body, text) = choose.choice(expected)
    kind = choose.random()
    streams = kind < 0.6
    if kind < 0.1:
        async with post(url, "/v1/completions", choose.choice(MALFORMED)) as (status, _):
            return "refused" if status in (400, 429) else f"wrong status {status}"
    longer = {"max_tokens": 60} if kind < 0.2 else {}
    async with post(url, "/v1/completions", body | longer | {"stream": streams}) as (
        status,
        reader,
    ):
        if status != 200:
            return "429" if status == 429 else f"wrong status {status}"
        if longer:
            await reader.readline()
            return "dropped"
        replies = (
            [e async for e in events(reader)] if streams else [json.loads(await reader.read())]
        )
    return "right" if "".join(r["choices"][0]["text"] for r in replies) == text else "wrong text"


async def one_hostile(url: str, name: str, path: str, body: bytes) -> str:
    async with post(url, path, body) as (status, reader):
        await reader.read()
    return {200: "served", 400: "refused", 429: "429"}.get(status, f"wrong status {status}: {name}")


async def load(url: str, numbers: range, clients: int, expected: list, hostile: dict) -> Counter:
    outcomes = Counter()
    pending = iter(numbers)

    async def client() -> None:
        for number in pending:
            turn, place = divmod(number, HOSTILE_EVERY)
            name = list(hostile)[turn % len(hostile)]
            is_hostile = place == turn % 5  # so that each fifth of the run has some
            sent = (
                one_hostile(url, name, *hostile[name])
                if is_hostile
                else one_request(url, number, expected)
            )
            outcomes[outcome := await asyncio.wait_for(sent, 300)] += 1
            if outcome == "429":
                await asyncio.sleep(1)  # as Retry-After says

    await asyncio.gather(*(client() for _ in range(clients)))
    return outcomes


async def beside_large_requests(url: str, context: int) -> tuple[list[float], float]:
    """Small requests' waits for a first token, and the longest step: a stream's longest pause."""
    endless = {"eos_token_id": [], "temperature": 1}
    large = [
        {"prompt": "Hi", "n": 64, "max_tokens": 100, **endless},
        {"prompt": [7] * (context - 192), "max_tokens": 1},
    ]

    async def times(body: dict) -> list[float]:
        began = time.perf_counter()
        async with post(url, "/v1/completions", body | {"stream": True}) as (_, reader):
            return [time.perf_counter() - began async for _ in events(reader)]

    watcher = asyncio.create_task(times({"prompt": "Hi", "max_tokens": 300, **endless}))
    others = asyncio.gather(*map(times, large))
    waits = []
    while not others.done():
        waits.append((await times({"prompt": f"Note {len(waits)}:", "max_tokens": 1}))[0])
    return waits, max(later - sooner for sooner, later in pairwise(await watcher))


def settled_gauges(url: str) -> dict[str, float]:
    time.sleep(1)
    lines = (line.split() for line in httpx.get(f"{url}/metrics").text.splitlines())
    return {line[0]: float(line[1]) for line in lines if line[0] != "#"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--kv-cache-memory", default="16MiB")
    parser.add_argument("--memory-cap", type=int, default=2 * 10**9, help="bytes, by ulimit -d")
    parser.add_argument("--crowds", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()

    model = checkpoint(args.model)
    llm = LLM(model, runner="native")
    expected = [(body, llm.generate(**body).text) for body in good_bodies(100)]
    capacity = llm._service.capacity
    hostile = hostile_requests(capacity.context, capacity.vocabulary)
    command = (
        "prlimit",
        f"--data={args.memory_cap}",
        sys.executable,
        "-m",
        "causeway",
        "serve",
        model,
        "--runner",
        "native",
    )
    with http_server(*command, "--kv-cache-memory", "400MB") as (process, url):
        for name, request in hostile.items():
            began = time.perf_counter()
            outcome = asyncio.run(one_hostile(url, name, *request))
            print(f"{name}, alone: {outcome} in {time.perf_counter() - began:.2f} s")
        statuses = set()
        for name in CROWDS if args.crowds else ():
            found, wait = asyncio.run(beside(url, name))
            statuses |= found
            print(f"{name}: statuses {sorted(found)}; a small chat waited at most {wait:.2f} s")
        print(f"peak: {peak_memory(process.pid) / 2**20:.0f} MiB")
        waits, step = asyncio.run(beside_large_requests(url, capacity.context))
        print(
            f"{len(waits)} small requests waited at most {max(waits):.2f} s; a step took {step:.2f}"
        )

    limits = ("--kv-cache-memory", args.kv_cache_memory, "--max-queue", args.clients * 5 // 8)
    outcomes = Counter()
    memory = []
    with http_server(*command, *limits) as (process, url):
        for part in range(5):
            outcomes += asyncio.run(
                load(url, range(part, args.requests, 5), args.clients, expected, hostile)
            )
            gauges = settled_gauges(url)
            memory.append(psutil.Process(process.pid).memory_info().rss)
        print(f"peak: {peak_memory(process.pid) / 2**20:.0f} MiB")
    print(dict(outcomes), f"preemptions: {gauges['causeway_preemptions']:.0f}")
    print("MiB after each fifth:", [round(size / 2**20) for size in memory])
    checks = {
        "a reply was wrong": any(outcome.startswith("wrong") for outcome in outcomes),
        "a careless client got a 5xx": max(statuses, default=0) >= 500,
        "no reply was right": not outcomes["right"],
        "the cache was never short": not gauges["causeway_preemptions"],
        "blocks or places in the queue leaked": gauges["causeway_kv_blocks_used"]
        or gauges["inf_queue_size"],
        "memory grew": memory[-1] - memory[0] > MEMORY_SLACK,
    }
    sys.exit("; ".join(fault for fault, found in checks.items() if found) or 0)


if __name__ == "__main__":
    main()
