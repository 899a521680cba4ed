"""safetensors files, whole or in shards.

The library checks and describes a file, and NumPy reads its rows. The library's own reads either
map the file, which doubles the peak of resident memory, or take several times as long.
"""

import math
import os
import re
import weakref
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from causeway.base.errors import LoadError, first_line
from causeway.base.files import version_of
from causeway.checkpoint.folder import Folder, refuse_lfs_pointer
from causeway.checkpoint.formats.shards import Shard, ShardTensor, shards_of, unchanged
from causeway.checkpoint.tensors import RAW, Tensor


@dataclass(frozen=True)
class _Stored(ShardTensor):
    offset: int

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        stop = self.clipped(stop)
        kind = np.dtype(RAW[self.dtype])
        row = math.prod(self.shape[1:])
        offset = self.offset + start * row * kind.itemsize
        with unchanged([self.shard]):
            values = np.fromfile(self.shard.path, kind, (stop - start) * row, offset=offset)
        return values.reshape(-1, *self.shape[1:])

    def unbind(self) -> list[Tensor]:
        size = math.prod(self.shape[1:]) * np.dtype(RAW[self.dtype]).itemsize
        offsets = (self.offset + index * size for index in range(self.shape[0]))
        return [replace(self, shape=self.shape[1:], offset=offset) for offset in offsets]

    def open_rows(self, files: ExitStack) -> NDArray[np.int64] | None:
        files.enter_context(unchanged([self.shard]))
        descriptor = files.enter_context(self.shard.path.open("rb", buffering=0)).fileno()
        row = math.prod(self.shape[1:]) * np.dtype(RAW[self.dtype]).itemsize
        offsets = self.offset + row * np.arange(self.shape[0], dtype=np.int64)
        return np.stack([np.full_like(offsets, descriptor), offsets], 1)

    def held_open(self) -> Tensor:
        with unchanged([self.shard]):
            descriptor = os.open(self.shard.path, os.O_RDONLY)
        held = _Open(self.dtype, self.shape, self.shard, self.offset, descriptor)
        weakref.finalize(held, os.close, descriptor)
        return held


@dataclass(frozen=True)
class _Open(_Stored):
    descriptor: int

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        kind = np.dtype(RAW[self.dtype])
        row = math.prod(self.shape[1:]) * kind.itemsize
        data = os.pread(
            self.descriptor, (self.clipped(stop) - start) * row, self.offset + start * row
        )
        if version_of(self.descriptor) != self.shard.version:
            raise LoadError(f"{self.shard.path} was overwritten: load the model again")
        return np.frombuffer(data, kind).reshape(-1, *self.shape[1:])


def _read_shard(shard: Shard) -> dict[str, ShardTensor]:
    path = shard.path
    refuse_lfs_pointer(path)
    try:
        file: Any = safe_open(path, "numpy")
    except SafetensorError as error:
        raise LoadError(
            f"{path} is truncated or is not safetensors ({first_line(error)}): "
            "download or copy it again"
        ) from None
    tensors: dict[str, ShardTensor] = {}
    offset = path.stat().st_size  # the format leaves no gap between tensors, nor after the last
    with file:
        for name in reversed(file.offset_keys()):
            described = file.get_slice(name)
            dtype = described.get_dtype()
            shape = tuple(described.get_shape())
            bits = re.search(r"\d+", dtype)  # BOOL names none
            offset -= math.prod(shape) * int(bits[0] if bits else 8) // 8
            tensors[name] = _Stored(dtype, shape, shard, offset)
    return tensors


def read(folder: Folder, stem: str) -> dict[str, ShardTensor] | None:
    if not (shards := shards_of(folder, f"{stem}.safetensors")):
        return None
    return {name: one for shard in shards for name, one in _read_shard(shard).items()}
