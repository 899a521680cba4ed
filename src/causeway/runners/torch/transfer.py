"""Moving a step's many small arrays to the device, and its results back, in one transfer each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """On CUDA the copy is queued behind the running step, and the host does not wait for it."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@dataclass
class Staged:
    """An array that waits to be uploaded. `tensor` is there once the upload has been sent."""

    array: NDArray[Any]
    tensor: torch.Tensor = None  # type: ignore[assignment]


class Upload:
    def __init__(self) -> None:
        self._staged: list[Staged] = []

    def ints(self, values: ArrayLike) -> Staged:
        self._staged.append(Staged(np.asarray(values, np.int32)))
        return self._staged[-1]

    def floats(self, values: ArrayLike) -> Staged:
        self._staged.append(Staged(np.asarray(values, np.float32)))
        return self._staged[-1]

    def send(self, device: torch.device) -> None:
        words = [entry.array.reshape(-1).view(np.int32) for entry in self._staged]
        sent = to_device(torch.from_numpy(np.concatenate(words)), device)
        sizes = [len(part) for part in words]
        views = zip(sent.long().split(sizes), sent.view(torch.float32).split(sizes), strict=True)
        for entry, (ints, floats) in zip(self._staged, views, strict=True):
            entry.tensor = (ints if entry.array.dtype == np.int32 else floats).view(
                entry.array.shape
            )


class Download:
    """Tensors of float32 or of integers, to become arrays. On CUDA, making this does not wait."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._layout = [(tensor.shape, tensor.is_floating_point()) for tensor in tensors]
        self._arrived: torch.cuda.Event | None = None
        words = [t.view(torch.int32) if t.is_floating_point() else t.int() for t in tensors]
        packed = torch.cat([part.flatten() for part in words]) if words else torch.empty(0)
        self._words = packed.to("cpu", non_blocking=packed.is_cuda)
        if packed.is_cuda:
            self._arrived = torch.cuda.Event()
            self._arrived.record(torch.cuda.current_stream(packed.device))

    def wait(self) -> list[NDArray[Any]]:
        if self._arrived:
            self._arrived.synchronize()
        arrays = []
        words = self._words.numpy()
        for shape, is_float in self._layout:
            part, words = np.split(words, [shape.numel()])
            arrays.append(part.view(np.float32 if is_float else np.int32).reshape(shape))
        return arrays
