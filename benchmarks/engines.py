"""Starting each engine at one of its settings, and giving it work."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from benchmarks.shapes import CACHE
from testbed.processes import LOG, spawn

Prompts = list[list[int]]


def peak_memory(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


@dataclass(frozen=True)
class Running:
    process: subprocess.Popen
    # (prompts, new tokens, sampled, seed). Only with a seed may a reply end early.
    generate: Callable[..., int]

    def peak_memory(self) -> int:
        return peak_memory(self.process.pid)

    def wait_until_idle(self) -> None:
        """For work that it does in the background, such as making a draft."""
        while psutil.Process(self.process.pid).cpu_percent(interval=0.5) > 20:
            pass


@dataclass(frozen=True)
class Setting:
    engine: str
    name: str
    start: Callable[[int, int], AbstractContextManager[Running]]  # (sequences, context of each)


def prepare(made: Path, *command: object) -> Path:
    """Run a peer's converter, unless what it makes is there."""
    if not made.exists():
        with spawn(*command) as process:
            if process.wait():
                raise RuntimeError(f"could not make {made}: see {LOG}")
    return made


@contextmanager
def worker(
    python: object, module: str, model: Path, threads: int, options: dict, *_: int
) -> Iterator[Running]:
    python = python if isinstance(python, tuple) else (python,)
    command = (*python, "-m", f"benchmarks.workers.{module}", model, threads, json.dumps(options))
    with spawn(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def answer() -> str:
            if not (line := process.stdout.readline()):
                raise RuntimeError(f"{module} ended early: see {LOG}")
            return line

        def generate(
            prompts: Prompts, new_tokens: int, sampled: bool, seed: int | None = None
        ) -> int:
            job = {"prompts": prompts, "new_tokens": new_tokens, "sampled": sampled, "seed": seed}
            print(json.dumps(job), file=process.stdin, flush=True)
            return int(answer())

        answer()
        yield Running(process, generate)


def causeway(model: Path, threads: int, **options: object) -> list[Setting]:
    start = partial(worker, sys.executable, "causeway", model, threads, options)
    name = "Causeway, torch runner" if options.get("runner") == "torch" else "Causeway"
    return [Setting(name, json.dumps(options), start)]


def baseline(python: Path, model: Path, threads: int, **options: object) -> list[Setting]:
    """Another version of Causeway. PYTHONPATH would not do: an editable install overrules it."""
    return [Setting("baseline", "", partial(worker, python, "causeway", model, threads, options))]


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
