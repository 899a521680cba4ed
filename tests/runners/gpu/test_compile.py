"""Every kernel compiles for the GPUs that people rent, within their registers and shared memory."""

import json
import os

import pytest

from tests.support import ROOT, python

pytest.importorskip("triton")

EVERYWHERE = {"_add_norm", "_rope_and_store", "_activate", "_matvec", "_dequantize"}
EVERYWHERE |= {"_elementwise", "_convolve", "_delta_rule", "_draw"}
FROM_AMPERE = {"_attend", "_merge", "_matmul", "_route", "_list_pairs", "_grouped", "_combine"}
SHARED_MEMORY = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227}  # KiB that a program may have
CARDS = list(map(int, os.environ.get("CARDS", "").split())) or list(SHARED_MEMORY)


@pytest.mark.builds
@pytest.mark.parametrize("capability", CARDS)
def test_every_kernel_compiles_with_no_spill(capability):
    module = "tests.runners.gpu.compile_kernels"
    result = python("-m", module, capability, cwd=ROOT, TRITON_INTERPRET="0")
    assert result.returncode == 0, result.stderr
    kernels = list(map(json.loads, result.stdout.splitlines()))
    assert [kernel for kernel in kernels if kernel["spilled"]] == []
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY[capability] * 1024
    own = FROM_AMPERE if capability >= 80 else set()
    assert {kernel["kernel"] for kernel in kernels} == EVERYWHERE | own
    assert all(kernel["mma"] for kernel in kernels if kernel["kernel"] in ("_attend", "_matmul"))
