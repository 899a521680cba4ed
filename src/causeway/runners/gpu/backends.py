"""The self-check at load, which finds the fastest kernels that are right on this GPU.

It runs in a process of its own, so a kernel that crashes or poisons the CUDA context costs speed
and nothing else. Triton's cache keeps what that process compiled.
"""

import logging
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass
from enum import IntEnum

from causeway.base.errors import LoadError
from causeway.models.program import Program

logger = logging.getLogger("causeway")

PROBE = [sys.executable, "-m", "causeway.runners.gpu.probe"]
PASSED = "passed: "  # opens a line of the probe's output, before a backend's name
_VARIABLE = "CAUSEWAY_GPU_KERNELS"
_TIME_LIMIT = 600  # seconds


class KernelBackend(IntEnum):
    TORCH = 1
    TRITON = 2
    GRAPHS = 3

    @property
    def title(self) -> str:
        return ("PyTorch kernels", "Triton kernels", "Triton kernels in CUDA graphs")[self - 1]


@dataclass(frozen=True)
class Trial:
    program: Program
    device: str
    dtype: str
    quantize: str | None
    highest: KernelBackend


def best_backend(trial: Trial) -> KernelBackend | None:
    """Return the fastest backend that agrees with the reference kernels, if even those run."""
    if forced := os.environ.get(_VARIABLE):
        if forced.upper() not in KernelBackend.__members__:
            raise LoadError(f"{_VARIABLE} must be graphs, triton or torch, got {forced!r}")
        return min(KernelBackend[forced.upper()], trial.highest)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    try:
        probe = subprocess.run(
            PROBE,
            input=pickle.dumps(trial),
            capture_output=True,
            timeout=_TIME_LIMIT,
            env=environment,
        )
        output = probe.stdout
        errors = probe.stderr.decode(errors="replace").strip().splitlines()
        cause = errors[-1] if errors and probe.returncode > 0 else f"status {probe.returncode}"
    except subprocess.TimeoutExpired as expired:
        output = expired.stdout or b""
        cause = f"no result in {_TIME_LIMIT} seconds"
    reached = max(
        (backend for backend in KernelBackend if f"{PASSED}{backend.name}".encode() in output),
        default=None,
    )
    if reached != trial.highest:
        failed = KernelBackend((reached or 0) + 1)
        logger.warning("%s fail their self-check, and are not used: %s", failed.title, cause)
    return reached
