"""A checkpoint's values as PyTorch's tensors, and back."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from causeway.checkpoint import four_bit, tensors

DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def from_stored(values: NDArray[Any], dtype: str) -> torch.Tensor:
    """NumPy holds the types that it lacks as integers."""
    if dtype == "BF16":
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    tensor = torch.from_numpy(values)
    return tensor.view(torch.float8_e4m3fn) if dtype == "F8_E4M3" else tensor


def read_whole(tensor: tensors.Tensor) -> torch.Tensor:
    dtype = "F32" if tensor.dtype in four_bit.TABLES else tensor.dtype
    values = np.require(tensors.convert(tensor.read(), tensor.dtype, dtype), requirements="W")
    return from_stored(values, dtype).reshape(tensor.shape)


@dataclass(frozen=True)
class Computed(tensors.Tensor):
    """A tensor that PyTorch makes when it is first read. Only the latest one is kept."""

    compute: Callable[[], torch.Tensor]

    @classmethod
    def of(cls, values: torch.Tensor) -> "Computed":
        """Take values that are in memory, in 16 bits if that loses nothing."""
        values = values.detach().cpu()
        kind = next((k for k in ("BF16", "F16") if values.to(DTYPES[k]).equal(values)), "F32")
        return cls(kind, tuple(values.shape), lambda: values)

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        rows = _latest(self)[start:stop]
        return rows.view(torch.uint8).numpy().view(tensors.STORAGE[self.dtype])


@functools.lru_cache(1)
def _latest(tensor: Computed) -> torch.Tensor:
    return tensor.compute().to(DTYPES[tensor.dtype]).contiguous()


forget_computed = _latest.cache_clear
