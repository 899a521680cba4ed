"""Whether there is a GPU, found without importing torch, which is slow, where there is none."""

import importlib.util
import logging
import os
import platform

from causeway.base.errors import LoadError, install_hint

logger = logging.getLogger("causeway")

_DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # CUDA, ROCm, and either under WSL


def has_torch() -> bool:
    return all(importlib.util.find_spec(name) for name in ("torch", "transformers", "accelerate"))


def _driver_present() -> bool:
    if platform.system() == "Darwin":
        return platform.machine() == "arm64"
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(map(os.path.exists, _DEVICE_FILES))


def find_gpu() -> str | None:
    """The kind of GPU that torch can use, if any. ROCm goes by the name of CUDA."""
    if not _driver_present():
        return None
    if not has_torch():
        logger.warning("this machine has a GPU, but torch is missing: %s", install_hint("torch"))
        return None
    import torch

    if torch.cuda.is_available():
        return "cuda"
    if torch.backends.mps.is_available():
        return "mps"
    if torch.version.cuda and os.path.exists(_DEVICE_FILES[0]):
        raise LoadError(
            f"this machine has an NVIDIA GPU that torch, built for CUDA {torch.version.cuda}, "
            "cannot use: update its driver (CUDA 13 needs 580), install a torch for an older CUDA, "
            "or set device to cpu"
        )
    logger.warning(
        "this machine has a GPU that this build of torch cannot use: install one that can"
    )
    return None


def count_gpus() -> int:
    import torch

    return torch.cuda.device_count()
