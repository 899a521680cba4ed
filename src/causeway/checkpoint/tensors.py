"""safetensors files, read a few rows at a time.

The files are read, not mapped: mapped pages would count as resident memory beside their repacked
copy. And NumPy has no bfloat16, so those tensors are held as their bits.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from causeway.base.errors import LoadError, UnsupportedError
from causeway.checkpoint.folder import Folder, refuse_lfs_pointer

STORAGE: dict[str, type[np.generic]] = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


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
class Tensor:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """Some rows, as stored."""
        stop = self.shape[0] if stop is None else min(stop, self.shape[0])
        kind, row = np.dtype(STORAGE[self.dtype]), math.prod(self.shape[1:])
        offset = self.offset + start * row * kind.itemsize
        values = np.fromfile(self.path, kind, (stop - start) * row, offset=offset)
        return values.reshape(-1, *self.shape[1:])

    def floats(self) -> NDArray[np.float32]:
        return convert(self.read(), self.dtype, "F32")


def read_file(path: Path) -> dict[str, Tensor]:
    damaged = f"{path} is truncated or damaged ({{}}): download or copy it again"
    size = path.stat().st_size
    with path.open("rb") as file:
        refuse_lfs_pointer(path, file.read(64))
        file.seek(0)
        start = 8 + int.from_bytes(file.read(8), "little")
        if start > size:
            raise LoadError(damaged.format("its header is incomplete"))
        header = file.read(start - 8)
    try:
        entries = {k: v for k, v in json.loads(header).items() if k != "__metadata__"}
        end = start + max((entry["data_offsets"][1] for entry in entries.values()), default=0)
        tensors = {
            name: Tensor(path, start + e["data_offsets"][0], e["dtype"], tuple(e["shape"]))
            for name, e in entries.items()
        }
    except (ValueError, LookupError, TypeError, AttributeError):
        raise LoadError(damaged.format("its header is not safetensors")) from None
    if end > size:
        raise LoadError(damaged.format(f"it has {size:,} of {end:,} bytes"))
    return tensors


def read_tensors(folder: Folder) -> dict[str, Tensor]:
    """Every tensor of a checkpoint, whole or in shards."""
    shards = sorted(set(folder.read_json(_INDEX).get("weight_map", {}).values()))
    files = shards if shards and not folder.has(_WHOLE) else [_WHOLE]
    folder.fetch(*files)
    if not shards and not folder.has(_WHOLE):
        raise UnsupportedError(f"it has no {_WHOLE}")
    tensors: dict[str, Tensor] = {}
    for name in files:
        if not folder.has(name):
            raise LoadError(f"{folder.name} lacks the shard {name}: download or copy it again")
        tensors |= read_file(folder.path / name)
    return tensors
