"""A checkpoint's tensor, in whatever format, read a few rows at a time."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# NumPy has no bfloat16, so those tensors are held as their bits.
STORAGE: dict[str, type[np.generic]] = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}


def convert(values: NDArray[Any], source: str, target: str) -> NDArray[Any]:
    """Values of one dtype as another, rounded to nearest even."""
    if source == target:
        return values
    if source == "BF16":
        values = (values.astype(np.uint32) << 16).view(np.float32)
    if target != "BF16":
        return values.astype(STORAGE[target])
    bits = values.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


@dataclass(frozen=True)
class Tensor(ABC):
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]

    @abstractmethod
    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """Some rows, as `STORAGE` holds their dtype."""

    def floats(self) -> NDArray[np.float32]:
        return convert(self.read(), self.dtype, "F32")
