"""A checkpoint's tensor, in whatever format, read a few rows at a time."""

import functools
from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from causeway.checkpoint import four_bit

# NumPy has no bfloat16, so those tensors are held as their bits.
STORAGE: dict[str, type[np.generic]] = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}
# What quantised checkpoints are made of. Their formats turn these into the above.
RAW: dict[str, type[np.generic]] = {**STORAGE, "U8": np.uint8, "I8": np.int8, "F8_E4M3": np.uint8}
RAW |= {"F64": np.float64, "I64": np.int64, "I32": np.int32, "BOOL": np.bool_}  # of buffers
_MEAN_ROWS = 4096  # read at a time


def convert(values: NDArray[Any], source: str, target: str) -> NDArray[Any]:
    """Values of one dtype as another, rounded to nearest even."""
    if source == target:
        return values
    if source in four_bit.TABLES:
        values = four_bit.widen(values, source)
    if source == "BF16":
        values = (values.astype(np.uint32) << 16).view(np.float32)
    if target != "BF16":
        return values.astype(STORAGE[target], copy=False)
    bits = values.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


@dataclass(frozen=True)
class Tensor(ABC):
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]

    @abstractmethod
    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """Some rows, as `STORAGE` holds their dtype, or as `four_bit` does."""

    def clipped(self, stop: int | None) -> int:
        rows = self.shape[0] if self.shape else 1
        return rows if stop is None else min(stop, rows)

    def floats(self) -> NDArray[np.float32]:
        return convert(self.read(), self.dtype, "F32")

    def rows_at(self, indices: list[int]) -> NDArray[np.float32]:
        if not all(0 <= index < self.shape[0] for index in indices):
            raise IndexError("a token is outside its embedding table")
        rows = np.concatenate([self.read(index, index + 1) for index in indices])
        return convert(rows, self.dtype, "F32")

    def open_rows(self, files: ExitStack) -> NDArray[np.int64] | None:
        """Return each row's file descriptor and offset, if they lie on disk as they are read."""
        return None

    def held_open(self) -> "Tensor":
        """Return a tensor that can still be read after its file is renamed, replaced or removed."""
        return self

    def unbind(self) -> "list[Tensor]":
        """Return its slices along the first dimension, such as each expert's matrix."""
        return [_Slice(self.dtype, self.shape[1:], self, index) for index in range(self.shape[0])]

    def transposed(self) -> "Tensor":
        dtype = "F32" if self.dtype in four_bit.TABLES else self.dtype
        return _Transposed(dtype, self.shape[::-1], self)


@dataclass(frozen=True)
class _Slice(Tensor):
    source: Tensor
    index: int

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        values: NDArray[Any] = self.source.read(self.index, self.index + 1)[0][start:stop]
        return values


@dataclass(frozen=True)
class _Transposed(Tensor):
    source: Tensor

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        values = _whole(self.source, self.dtype).T[start:stop]
        if self.clipped(stop) == self.shape[0]:
            _whole.cache_clear()
        return np.ascontiguousarray(values)

    def transposed(self) -> Tensor:
        return self.source


@functools.lru_cache(1)
def _whole(tensor: Tensor, dtype: str) -> NDArray[Any]:
    return convert(tensor.read(), tensor.dtype, dtype)


@dataclass(frozen=True)
class Reordered(Tensor):
    """Some runs of the rows of several matrices, which are counted as if they were one."""

    sources: tuple[Tensor, ...]
    order: tuple[range, ...]

    @classmethod
    def of(cls, sources: list[Tensor], order: tuple[range, ...]) -> Tensor:
        dtypes = {source.dtype for source in sources}
        shape = (sum(map(len, order)), sources[0].shape[1])
        return cls(dtypes.pop() if len(dtypes) == 1 else "F32", shape, tuple(sources), order)

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        wanted = np.concatenate(self.order)[start:stop]
        pieces, places = [], []
        for source in self.sources:
            (inside,) = ((wanted >= 0) & (wanted < source.shape[0])).nonzero()
            if len(rows := wanted[inside]):
                read = source.read(int(rows.min()), int(rows.max()) + 1)[rows - rows.min()]
                pieces.append(convert(read, source.dtype, self.dtype))
                places.append(inside)
            wanted = wanted - source.shape[0]
        values: NDArray[Any] = np.concatenate(pieces)[np.concatenate(places).argsort()]
        return values


@dataclass(frozen=True)
class Rows(Tensor):
    """Consecutive rows of another tensor."""

    source: Tensor
    first: int

    @classmethod
    def split(cls, source: Tensor, count: int) -> list[Tensor]:
        rows = source.shape[0] // count
        return [
            cls(source.dtype, (rows, *source.shape[1:]), source, n * rows) for n in range(count)
        ]

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        return self.source.read(self.first + start, self.first + self.clipped(stop))


@dataclass(frozen=True)
class Patched(Tensor):
    """A table of embeddings with some rows replaced."""

    source: Tensor
    indices: tuple[int, ...]
    rows: Tensor

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        values = self.source.read(start, stop).copy()
        places = np.array(self.indices) - start
        inside = (places >= 0) & (places < len(values))
        if inside.any():
            values[places[inside]] = convert(self.rows.read(), self.rows.dtype, self.dtype)[inside]
        return values


@dataclass(frozen=True)
class Resized(Tensor):
    """A table of embeddings with more or fewer rows. New ones are the mean, as in transformers."""

    source: Tensor

    @classmethod
    def of(cls, source: Tensor, rows: int) -> Tensor:
        is_same = rows == source.shape[0]
        return source if is_same else cls(source.dtype, (rows, *source.shape[1:]), source)

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        stop = self.clipped(stop)
        old = self.source.shape[0]
        kept = self.source.read(min(start, old), min(stop, old))
        if stop <= old:
            return kept
        return np.concatenate([kept, np.tile(self._mean(), (stop - max(start, old), 1))])

    def _mean(self) -> NDArray[Any]:
        old = self.source.shape[0]
        pieces = (self.source.read(row, row + _MEAN_ROWS) for row in range(0, old, _MEAN_ROWS))
        total = sum(convert(piece, self.dtype, "F32").sum(0, np.float64) for piece in pieces)
        return convert(np.asarray(total / old, np.float32), "F32", self.dtype)
