"""NEON under emulation, and the kernels under sanitizers. `make test-builds` prepares both."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from causeway import LLM
from causeway.runners.cpu.kernels import instruction_sets
from tests.support import ROOT, oracle
from tests.support.cases import CASES, build_case

ARM, SANITIZED = ROOT / "build/arm64", ROOT / "build/sanitized"
pytestmark = pytest.mark.builds


def check(tmp_path, interpreter, modules, isa, cases, **variables):
    folders = [build_case(tmp_path / case, case) for case in cases]
    tokens = oracle.random_tokens(270)
    script = Path(__file__).with_name("other_build.py")
    result = subprocess.run(
        [*interpreter, script, modules, json.dumps(tokens), *folders],
        env=os.environ | variables | {"CAUSEWAY_ISA": isa},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    for folder, line in zip(folders, result.stdout.splitlines(), strict=True):
        found, model = json.loads(line), oracle.load(folder)
        assert isa in found["build"]
        assert found["invariant"]
        for quantize in ("int8", "int4"):  # rounding may go another way, but rarely
            here = LLM(folder, quantize=quantize).score(tokens[:40]).logprobs
            assert np.abs(found[quantize] - here).mean() < 0.05
        assert found["greedy"] == oracle.greedy(model, tokens[:20], 6)
        np.testing.assert_allclose(found["logprobs"], oracle.logprobs(model, tokens), atol=1e-3)


# The second build differs from the first only in how it multiplies quantised weights.
@pytest.mark.parametrize(("isa", "cases"), [("neon", CASES), ("neon_dot", ["llama"])])
def test_neon_matches_transformers(tmp_path, isa, cases):
    emulator = ["qemu-aarch64", "-L", ARM / "root", ARM / "root/usr/bin/python3"]
    check(tmp_path, emulator, ARM / "kernels", isa, cases, PYTHONPATH=f"{ROOT}/src:{ARM}/packages")


def test_sanitizers_find_nothing(tmp_path):
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    isa = "avx2" if "avx2" in instruction_sets() else "portable"
    preload = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    check(tmp_path, [sys.executable], SANITIZED, isa, CASES, **preload)


def test_thread_sanitizer_finds_no_race_in_the_pool(tmp_path):
    sources = [Path(__file__).with_name("pool_race.cpp"), ROOT / "csrc/pool.cpp"]
    flags = ["-std=c++20", "-O1", "-fsanitize=thread", "-DCAUSEWAY_PORTABLE", f"-I{ROOT}/csrc"]
    subprocess.run(["g++", *flags, *sources, "-o", tmp_path / "race"], check=True)
    # ThreadSanitizer cannot lay out its memory under the randomisation of recent kernels.
    result = subprocess.run(["setarch", "-R", tmp_path / "race"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
