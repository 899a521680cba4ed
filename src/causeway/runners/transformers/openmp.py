"""PyTorch's OpenMP threads, on which our kernels run too."""

import ctypes

import torch

_LIBRARY = ctypes.CDLL(torch._C.__file__)
_SOFT = 1  # omp_pause_soft


def entry() -> int:
    """Return the address through which our jobs run on those threads, or 0 if there is none."""
    parallel = getattr(_LIBRARY, "GOMP_parallel", None)
    return (parallel and ctypes.cast(parallel, ctypes.c_void_p).value) or 0


def dismiss_workers() -> None:
    """End the calling thread's workers. They start again when it next needs them.

    Each thread has workers of its own. While a process has more of them than cores, all of them
    sleep between jobs instead of spinning, which costs a decode a fifth of its speed.
    """
    if pause := getattr(_LIBRARY, "omp_pause_resource_all", None):
        pause(_SOFT)
