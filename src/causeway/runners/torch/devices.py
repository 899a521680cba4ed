"""What a device can do and hold."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

import torch

from causeway.base import machine
from causeway.base.errors import DeviceLostError, LoadError, first_line


def check_device(name: str) -> None:
    device = torch.device(name)
    count = torch.backends.mps.is_available() if name == "mps" else torch.cuda.device_count()
    if name != "cpu" and (device.index or 0) >= count:
        raise LoadError(f"torch finds no device {name}: check its driver, or use device='auto'")


def is_ampere_or_later(device: torch.device) -> bool:
    """Whether an NVIDIA GPU has bf16, and tensor cores that Triton can use."""
    return torch.cuda.get_device_capability(device) >= (8, 0)


def choose_dtype(option: str, device: str, stored: Any) -> torch.dtype:
    if option != "auto":
        dtype: torch.dtype = getattr(torch, option)
        return dtype
    if device.startswith("cuda"):
        in_hardware = torch.version.hip or is_ampere_or_later(torch.device(device))
        return torch.bfloat16 if in_hardware else torch.float16
    if device == "mps":
        return torch.bfloat16 if torch.backends.mps.is_macos_or_newer(14, 0) else torch.float16
    return torch.bfloat16 if stored == "bfloat16" else torch.float32


def free_memory(name: str | torch.device, emptied: bool = True) -> int:
    """Plain "cuda" stands for all of them together. If `emptied`, torch's cache counts as free."""
    device = torch.device(name)
    if device.type == "cuda":
        if emptied:
            torch.cuda.empty_cache()
        indices = range(torch.cuda.device_count()) if device.index is None else [device.index]
        return sum(torch.cuda.mem_get_info(index)[0] for index in indices)
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    return machine.free_memory()


def reclaim() -> None:
    """Give back to the driver the memory of tensors that nothing uses."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@contextlib.contextmanager
def working_on(device: torch.device) -> Iterator[None]:
    """Makes a device the current one, and tells a fault that it cannot recover from."""
    current = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    try:
        with current, torch.inference_mode():
            yield
    except Exception:
        try:
            synchronize(device)  # after a fatal error, every CUDA call fails
        except Exception as lasting:
            raise DeviceLostError(
                f"the GPU {device} has failed ({first_line(lasting)}): restart the process"
            ) from lasting
        raise
