"""llama.cpp and its fork ik_llama.cpp as peers, through their servers."""

import re
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx

from benchmarks.engines import Prompts, Running, Setting, prepare
from benchmarks.shapes import CACHE
from testbed.processes import http_server

Flags = tuple[object, ...]
QUANTIZED = {"int8": ["Q8_0"], "int4": ["Q4_0", "IQ4_NL"]}  # their formats of the same size
WITH_IMPORTANCE = "Q4_K_M"  # the one that people run, made with an importance matrix


@dataclass(frozen=True)
class LlamaCpp:
    source: Path  # with its programs in `build`

    name = "llama.cpp"
    tunings = (("-fa", "on"), ("-fa", "off"))

    def program(self, name: str) -> Path:
        return self.source / "build/bin" / name

    def gguf(self, model: Path, name: str, kind: str) -> Path:
        """Whichever of the two is asked first makes the file, and both read it."""
        file = CACHE / f"{Path(name).name}-{kind}.gguf"
        if kind in ("bf16", "f16", "f32"):
            convert = self.source / "convert_hf_to_gguf.py"
            flags = ["--outtype", kind, "--outfile", file] + ["--no-mtp"] * ("qwen3.5" in name)
            return prepare(file, sys.executable, convert, model, *flags)
        whole = self.gguf(model, name, "f16")
        return prepare(file, self.program("llama-quantize"), whole, file, kind)

    def with_importance(self, model: Path, name: str, text: Path, skipped: int) -> Path:
        """The matrix is measured on as many chunks of a text as are `skipped`, which are judged."""
        whole = self.gguf(model, name, "f16")
        matrix = whole.with_suffix(".imatrix.gguf")
        chunks = ("--from-chunk", skipped, "--chunks", skipped, "-c", 512)
        prepare(
            matrix, self.program("llama-imatrix"), "-m", whole, "-f", text, *chunks, "-o", matrix
        )
        file = CACHE / f"{Path(name).name}-{WITH_IMPORTANCE}.gguf"
        quantize = (self.program("llama-quantize"), "--imatrix", matrix)
        return prepare(file, *quantize, whole, file, WITH_IMPORTANCE)

    def lookups(self) -> list[Flags]:
        short = ("--spec-ngram-simple-size-n", 3, "--spec-ngram-simple-size-m", 16)
        return [("--spec-type", "ngram-simple"), ("--spec-type", "ngram-simple", *short)]

    def draft(self, gguf: Path, most: int, least_chance: float) -> Flags:
        limits = ("--spec-draft-n-max", most, "--spec-draft-p-min", least_chance)
        return "-md", gguf, "--spec-type", "draft-simple", *limits

    def command(
        self, gguf: Path, threads: int, flags: Flags, sequences: int, context: int
    ) -> Flags:
        sizes = ("--parallel", sequences, "--ctx-size", sequences * context, "--threads", threads)
        return self.program("llama-server"), "--model", gguf, *sizes, *flags

    def settings(
        self, ggufs: Sequence[Path], threads: int, speculations: Sequence[Flags] = ((),)
    ) -> list[Setting]:
        return [
            Setting(
                self.name,
                " ".join([gguf.stem.rpartition("-")[2], *map(str, flags)]),
                partial(self._serve, gguf, threads, flags),
            )
            for gguf in ggufs
            for flags in (tuning + more for tuning in self.tunings for more in speculations)
        ]

    @contextmanager
    def _serve(self, *arguments: object) -> Iterator[Running]:
        # --cache-ram 0 spares it from copying each finished prompt's cache aside.
        command = (*self.command(*arguments), "--cache-ram", 0)
        with http_server(*command) as (process, url), httpx.Client(timeout=None) as client:

            def generate(
                prompts: Prompts, new_tokens: int, sampled: bool, seed: int | None = None
            ) -> int:
                body = {"n_predict": new_tokens, "ignore_eos": seed is None, "seed": seed or 0}
                body |= {"temperature": 0.7 * sampled, "top_p": 0.9, "top_k": 50, "min_p": 0}

                def complete(prompt: list[int]) -> int:
                    asked = body | {"prompt": prompt, "cache_prompt": True}
                    reply = client.post(f"{url}/completion", json=asked)
                    # The fork makes every token, then fails to write a text that is not UTF-8.
                    if reply.is_error and seed is None and re.search("UTF-8|parse", reply.text):
                        print(f"  {self.name}: {reply.text[:120]}", file=sys.stderr)
                        return new_tokens
                    if reply.is_error:
                        raise RuntimeError(f"{self.name} failed: {reply.text}")
                    return reply.json()["tokens_predicted"]

                with ThreadPoolExecutor(len(prompts)) as threads:
                    return sum(threads.map(complete, prompts))

            yield Running(process, generate)


@dataclass(frozen=True)
class IkLlamaCpp(LlamaCpp):
    upstream: Path | None = None  # llama.cpp's source

    name = "ik_llama.cpp"
    tunings = (("-rtr",), ())  # -rtr repacks weights as they load

    def gguf(self, model: Path, name: str, kind: str) -> Path:
        if "qwen3.5" not in name:
            return super().gguf(model, name, kind)
        # Its own converter lacks this family, and it cannot read the matrices that llama.cpp's
        # merges. So that one runs again, without merging.
        file = CACHE / f"{Path(name).name}-unmerged-{kind}.gguf"
        program = (
            f"import sys; sys.path.insert(0, {str(self.upstream)!r}); "
            "import convert_hf_to_gguf, conversion.qwen as qwen; "
            "qwen.Qwen3_5TextModel._SHARED_INPUT_MERGES = (); convert_hf_to_gguf.main()"
        )
        flags = ("--outtype", kind, "--outfile", file, "--no-mtp")
        return prepare(file, sys.executable, "-c", program, model, *flags)

    def lookups(self) -> list[Flags]:
        return [
            ("--spec-type", "ngram-simple"),
            ("--spec-type", "ngram-simple:ngram_size_n=3,n_max=16"),
        ]

    def draft(self, gguf: Path, most: int, least_chance: float) -> Flags:
        return "-md", gguf, "--spec-type", f"draft:n_max={most},p_min={least_chance}"
