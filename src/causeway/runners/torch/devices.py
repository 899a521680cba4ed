"""What a device can do and hold."""

from typing import Any

import torch

from causeway.base import machine
from causeway.base.errors import LoadError


def check_device(name: str) -> None:
    device = torch.device(name)
    count = torch.backends.mps.is_available() if name == "mps" else torch.cuda.device_count()
    if name != "cpu" and (device.index or 0) >= count:
        raise LoadError(f"torch finds no device {name}: check its driver, or use device='auto'")


def choose_dtype(option: str, device: str, stored: Any) -> torch.dtype:
    if option != "auto":
        dtype: torch.dtype = getattr(torch, option)
        return dtype
    if device.startswith("cuda"):
        in_hardware = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if in_hardware else torch.float16
    if device == "mps":
        return torch.bfloat16 if torch.backends.mps.is_macos_or_newer(14, 0) else torch.float16
    return torch.bfloat16 if stored == "bfloat16" else torch.float32


def free_memory(name: str | torch.device) -> int:
    """Plain "cuda" stands for all of them together."""
    device = torch.device(name)
    if device.type == "cuda":
        torch.cuda.empty_cache()
        indices = range(torch.cuda.device_count()) if device.index is None else [device.index]
        return sum(torch.cuda.mem_get_info(index)[0] for index in indices)
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    return machine.free_memory()
