"""The GPU runner on a real GPU if there is one, and otherwise on the CPU."""

import pytest

from causeway.runners import choice, gpu

torch = pytest.importorskip("torch")

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda:0" if HAS_GPU else "cpu"


def use_gpu_runner(patch, kernels, measure_memory=False):
    """Makes it the native runner, on the given kernels. On a CPU, Triton's are interpreted."""
    from causeway.runners.gpu import loading

    patch.setenv("CAUSEWAY_RUNNER", "native")
    patch.setenv("CAUSEWAY_DEVICE", DEVICE)
    patch.setenv("CAUSEWAY_KV_CACHE_MEMORY", "64MiB")
    if kernels:
        patch.setenv("CAUSEWAY_GPU_KERNELS", kernels)
    if not HAS_GPU:
        patch.setitem(choice.NATIVE, "cpu", gpu)
        patch.setattr(loading, "SEQUENCES", 16)
        patch.setattr(loading, "STEP_TOKENS", 256)
    if not HAS_GPU and not measure_memory:
        patch.setattr(loading, "_spare_after_worst_step", lambda *_: 2**30)
