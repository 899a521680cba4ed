"""A checkpoint's values as PyTorch's tensors."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


def from_stored(values: NDArray[Any], dtype: str) -> torch.Tensor:
    """NumPy holds the types that it lacks as integers."""
    if dtype == "BF16":
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    tensor = torch.from_numpy(values)
    return tensor.view(torch.float8_e4m3fn) if dtype == "F8_E4M3" else tensor
