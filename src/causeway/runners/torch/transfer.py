"""Moving a step's many small arrays to the device, and its results back, in one transfer each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray


@dataclass
class Parcel:
    """An array that is on its way. `tensor` is there once the upload has been sent."""

    array: NDArray[Any]
    tensor: torch.Tensor = None  # type: ignore[assignment]


class Upload:
    def __init__(self) -> None:
        self._parcels: list[Parcel] = []

    def ints(self, values: ArrayLike) -> Parcel:
        self._parcels.append(Parcel(np.asarray(values, np.int32)))
        return self._parcels[-1]

    def floats(self, values: ArrayLike) -> Parcel:
        self._parcels.append(Parcel(np.asarray(values, np.float32)))
        return self._parcels[-1]

    def send(self, device: torch.device) -> None:
        words = [parcel.array.reshape(-1).view(np.int32) for parcel in self._parcels]
        sent = torch.from_numpy(np.concatenate(words)).to(
            device, non_blocking=device.type == "cuda"
        )
        sizes = [len(part) for part in words]
        views = zip(sent.long().split(sizes), sent.view(torch.float32).split(sizes), strict=True)
        for parcel, (ints, floats) in zip(self._parcels, views, strict=True):
            parcel.tensor = (ints if parcel.array.dtype == np.int32 else floats).view(
                parcel.array.shape
            )


def download(tensors: Sequence[torch.Tensor]) -> list[NDArray[Any]]:
    """Tensors of float32 or of integers, as arrays."""
    words = [(t.view(torch.int32) if t.is_floating_point() else t.int()).flatten() for t in tensors]
    parts = torch.cat(words).cpu().split([len(part) for part in words])
    return [
        part.numpy()
        .view(np.float32 if tensor.is_floating_point() else np.int32)
        .reshape(tensor.shape)
        for part, tensor in zip(parts, tensors, strict=True)
    ]
