"""What a second replica adds, on a Ray cluster of two one-CPU nodes on this machine."""

import argparse
import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from huggingface_hub.constants import HF_HOME

from benchmarks.client import post
from benchmarks.engines import free_port
from benchmarks.report import Figure, publish
from benchmarks.rows import random_prompts
from benchmarks.shapes import CACHE, SMOLLM2, checkpoint

_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: listen on loopback alone
    "RAY_AUTH_MODE": "disabled",
}


@contextmanager
def local_cluster() -> Iterator[str]:
    """Yields its address. It listens on loopback, and calls nothing beyond it."""
    with (
        mock.patch.dict(os.environ, _PRIVATE),
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
    ):
        # Without this file Ray asks the clouds' metadata servers where it is, reporting on or off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        with subprocess.Popen(
            [sys.executable, "-m", "benchmarks.workers.ray_nodes"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"HOME": home, "RAY_TMPDIR": home, "HF_HOME": HF_HOME},
        ) as nodes:
            if not (address := nodes.stdout.readline().strip()):
                raise RuntimeError("Ray did not start")
            yield address


@contextmanager
def ray_serve(address: str) -> Iterator[str]:
    """Yields the URL of a proxy that applications can be run behind."""
    import ray
    from ray import serve

    with ray.init(address, log_to_driver=False):
        port = free_port()
        serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            serve.shutdown()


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
