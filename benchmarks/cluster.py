"""What a second replica adds, on a Ray cluster of two one-CPU nodes on this machine."""

import argparse
import asyncio
import statistics
import time
from pathlib import Path

from benchmarks.client import post
from benchmarks.report import Figure, publish
from benchmarks.rows import random_prompts
from benchmarks.shapes import CACHE, SMOLLM2, checkpoint
from testbed.cluster import local_cluster, ray_serve


async def prompt_speed(url: str, requests: int, seed: int) -> float:
    """Tokens a second, for 512-token prompts from 8 clients."""
    pending = iter(random_prompts(requests, 512, seed))

    async def client() -> None:
        for prompt in pending:
            body = {"prompt": prompt, "max_tokens": 1}
            async with post(url, "/v1/completions", body) as (status, reader):
                reply = await reader.read()
                if status != 200:
                    raise RuntimeError(f"status {status}: {reply!r}")

    began = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(8)))
    return requests * 512 / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, default=CACHE / "cluster.json")
    args = parser.parse_args()

    model = str(checkpoint(args.model))
    speeds = {2: [], 1: []}
    with local_cluster() as address, ray_serve(address) as url:
        from ray import serve

        from causeway.cluster.serve import application

        for round_ in range(args.rounds):
            for count, values in speeds.items():
                replicas = {"min_replicas": count, "max_replicas": count}
                serve.run(application({"model": model, "threads": 1, **replicas}))
                asyncio.run(prompt_speed(url, 4, seed=-1))
                values.append(asyncio.run(prompt_speed(url, 12 * count, seed=round_)))
                serve.delete("default")
    figures = [
        Figure("512-token prompts", "tokens/s", name, "", statistics.median(values), values)
        for name, values in zip(("two replicas", "one replica"), speeds.values(), strict=True)
    ]
    publish(figures, args.json, model=args.model)


if __name__ == "__main__":
    main()
