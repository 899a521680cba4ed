"""Starting each engine at one of its settings, and giving it work."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx

from benchmarks.shapes import CACHE

Prompts = list[list[int]]
QUANTIZED = {"int8": "Q8_0", "int4": "Q4_0"}  # llama.cpp's formats of the same size
_LOOKUPS = [
    ("--spec-type", "ngram-simple"),
    (
        "--spec-type",
        "ngram-simple",
        "--spec-ngram-simple-size-n",
        "3",
        "--spec-ngram-simple-size-m",
        "16",
    ),
]


def peak_memory(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


@dataclass(frozen=True)
class Running:
    process: subprocess.Popen
    generate: Callable[[Prompts, int, bool], int]

    def peak_memory(self) -> int:
        return peak_memory(self.process.pid)


@dataclass(frozen=True)
class Setting:
    engine: str
    name: str
    start: Callable[[int, int], AbstractContextManager[Running]]  # (sequences, context of each)


@contextmanager
def spawn(*command: object, **streams: object) -> Iterator[subprocess.Popen]:
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "engines.log").open("a") as log:
        streams = {"stdout": log, "stderr": log, **streams}
        with subprocess.Popen(list(map(str, command)), text=True, **streams) as process:
            try:
                yield process
            finally:
                process.kill()


def prepare(made: Path, *command: object) -> Path:
    """Run a peer's converter, unless what it makes is there."""
    if not made.exists():
        with spawn(*command) as process:
            if process.wait():
                raise RuntimeError(f"could not make {made}: see {CACHE}/engines.log")
    return made


@contextmanager
def worker(
    python: object, module: str, model: Path, threads: int, options: dict, *_: int
) -> Iterator[Running]:
    command = (python, "-m", f"benchmarks.workers.{module}", model, threads, json.dumps(options))
    with spawn(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def answer() -> str:
            if not (line := process.stdout.readline()):
                raise RuntimeError(f"{module} ended early: see {CACHE}/engines.log")
            return line

        def generate(prompts: Prompts, new_tokens: int, sampled: bool) -> int:
            job = {"prompts": prompts, "new_tokens": new_tokens, "sampled": sampled}
            print(json.dumps(job), file=process.stdin, flush=True)
            return int(answer())

        answer()
        yield Running(process, generate)


def causeway(model: Path, threads: int, **options: object) -> list[Setting]:
    start = partial(worker, sys.executable, "causeway", model, threads, options)
    return [Setting("Causeway", json.dumps(options), start)]


def transformers(model: Path, threads: int) -> list[Setting]:
    start = partial(worker, sys.executable, "transformers", model, threads)
    return [
        Setting("transformers", dtype, partial(start, {"dtype": dtype}))
        for dtype in ("bfloat16", "float32")
    ]


def openvino(model: Path, threads: int, python: Path, name: str, lookup: bool) -> list[Setting]:
    os.environ["CI"] = "true"  # switches OpenVINO's telemetry off
    exported = CACHE / f"{name}-openvino"
    export = (
        "export",
        "openvino",
        "--task",
        "text-generation-with-past",
        "--weight-format",
        "fp16",
    )
    optimum = python.with_name("optimum-cli")
    prepare(exported / "openvino_model.bin", optimum, *export, "--model", model, exported)
    start = partial(worker, python, "openvino", exported, threads)
    caches = {"16-bit cache": {"KV_CACHE_PRECISION": "f16"}, "8-bit cache": {}}
    if lookup:
        caches = {
            f"{key}, lookup": {**value, "prompt_lookup": True} for key, value in caches.items()
        }
    return [Setting("OpenVINO", key, partial(start, value)) for key, value in caches.items()]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def http_server(*command: object) -> Iterator[tuple[subprocess.Popen, str]]:
    """Start a server that takes --port on loopback, and wait until it is healthy."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with (
        spawn(*command, "--host", "127.0.0.1", "--port", port) as process,
        httpx.Client() as client,
    ):
        while process.poll() is None:
            try:
                if client.get(f"{url}/health").is_success:
                    break
            except httpx.TransportError:
                pass
            time.sleep(0.02)
        else:
            raise RuntimeError(f"{command[0]} ended early: see {CACHE}/engines.log")
        yield process, url


@dataclass(frozen=True)
class LlamaCpp:
    """A llama.cpp source folder, with its programs in `build`."""

    source: Path
    build: str = "build"

    def program(self, name: str) -> Path:
        return self.source / self.build / "bin" / name

    def gguf(self, model: Path, name: str, kind: str) -> Path:
        file = CACHE / f"{name}-{kind}.gguf"
        if kind in ("bf16", "f16", "f32"):
            convert = self.source / "convert_hf_to_gguf.py"
            return prepare(
                file, sys.executable, convert, model, "--outtype", kind, "--outfile", file
            )
        whole = self.gguf(model, name, "bf16")
        return prepare(file, self.program("llama-quantize"), whole, file, kind)

    def command(self, gguf: Path, threads: int, flash: str, sequences: int, context: int) -> tuple:
        sizes = ("--parallel", sequences, "--ctx-size", sequences * context, "--threads", threads)
        return self.program("llama-server"), "--model", gguf, "--flash-attn", flash, *sizes

    def settings(
        self,
        model: Path,
        threads: int,
        name: str,
        kinds: list[str],
        flashes: list[str],
        lookup: bool,
    ) -> list[Setting]:
        return [
            Setting(
                "llama.cpp",
                " ".join([kind, "flash attention", flash, *more]),
                partial(self._serve, more, self.gguf(model, name, kind), threads, flash),
            )
            for kind in kinds
            for flash in flashes
            for more in (_LOOKUPS if lookup else [()])
        ]

    @contextmanager
    def _serve(self, more: tuple[str, ...], *arguments: object) -> Iterator[Running]:
        # --cache-ram 0 spares it from copying each finished prompt's cache aside.
        command = (*self.command(*arguments), "--cache-ram", 0, *more)
        with http_server(*command) as (process, url), httpx.Client(timeout=None) as client:

            def generate(prompts: Prompts, new_tokens: int, sampled: bool) -> int:
                body = {"prompt": prompts, "n_predict": new_tokens, "ignore_eos": True, "min_p": 0}
                body |= {"temperature": 0.7 * sampled, "top_p": 0.9, "top_k": 50}
                reply = client.post(f"{url}/completion", json=body).raise_for_status().json()
                replies = reply if isinstance(reply, list) else [reply]
                return sum(one["tokens_predicted"] for one in replies)

            yield Running(process, generate)
