"""Fusing tensors and streaming them into the kernels' matrices, a few megabytes at a time."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from causeway.base.options import Options
from causeway.checkpoint.tensors import Tensor, convert

PANEL = 32  # outputs; see csrc/panel.h
_READ_WEIGHTS = 2**21

_ROUNDED_TO = {"bfloat16": "BF16", "float16": "F16"}
_MOST_EXCEPTIONS = 0.002  # of a compact matrix's weights; each costs a mispredicted branch

Array = NDArray[Any]
Packed = dict[tuple[Tensor, ...], tuple[Any, str]]  # each matrix and its format, by its parts


def compacts(kernels: ModuleType, options: Options) -> bool:
    """The portable build has no byte shuffle, so there 12 bits would be slower than 16."""
    return options.compact_weights and not kernels.__name__.endswith("portable")


def bytes_per_weight(kernels: ModuleType, options: Options, stored: str) -> float:
    dtype = _ROUNDED_TO.get(options.dtype, stored)
    return 4 if dtype == "F32" else 1.5 if dtype == "BF16" and compacts(kernels, options) else 2


def pad_rows(rows: Array) -> Array:
    """Add zeros up to a whole number of panels."""
    missing = -len(rows) % PANEL
    return np.pad(rows, [(0, missing)] + [(0, 0)] * (rows.ndim - 1)) if missing else rows


def fuse(parts: Sequence[Array], gated: bool) -> Array:
    """Parts one after another or, if gated, as half a panel of each in turn."""
    if not gated:
        return np.concatenate(parts)
    rest = parts[0].shape[1:]
    halves = [pad_rows(part).reshape(-1, PANEL // 2, *rest) for part in parts]
    return np.stack(halves, axis=1).reshape(-1, *rest)


def _pieces(parts: Sequence[Tensor], dtype: str, gated: bool, transposed: bool) -> Iterator[Array]:
    """The rows of the fused matrix, in order."""
    if transposed:
        yield from (convert(part.read(), part.dtype, dtype).T for part in parts)
        return
    count = max(1, _READ_WEIGHTS // parts[0].shape[1] // PANEL) * PANEL
    for group in [parts] if gated else [[part] for part in parts]:
        for row in range(0, group[0].shape[0], count):
            read = [convert(part.read(row, row + count), part.dtype, dtype) for part in group]
            yield fuse(read, gated) if gated else read[0]


class Packer:
    def __init__(
        self,
        kernels: ModuleType,
        pool: object,
        options: Options,
        stopping: threading.Event | None = None,
        earlier: Packed | None = None,
    ) -> None:
        """`earlier` holds matrices that were packed with the same options."""
        self._stopping = stopping
        self.kernels = kernels
        self._pool = pool
        self._rounded_to = _ROUNDED_TO.get(options.dtype)
        self._quantize = options.quantize and options.quantize.upper()
        self._compact = compacts(kernels, options)
        self._earlier = earlier or {}
        self.packed: Packed = {}

    @property
    def formats(self) -> set[str]:
        return {name for _, name in self.packed.values()}

    def pack(
        self,
        parts: Sequence[Tensor],
        gated: bool = False,
        transposed: bool = False,
        table: bool = False,
    ) -> Any:
        """A `table` embeds or predicts tokens. At 4 bits those would cost the most accuracy."""
        if (key := tuple(parts)) not in self.packed:  # a tied head is there already
            self.packed[key] = self._earlier.get(key) or self._pack(parts, gated, transposed, table)
        return self.packed[key][0]

    def _pack(
        self, parts: Sequence[Tensor], gated: bool, transposed: bool, table: bool
    ) -> tuple[Any, str]:
        stored = {part.dtype for part in parts}
        dtype = self._rounded_to or (stored.pop() if len(stored) == 1 else "F32")
        shapes = [part.shape[::-1] if transposed else part.shape for part in parts]
        outputs = sum(rows + (-rows % PANEL if gated else 0) for rows, _ in shapes)
        inputs = shapes[0][1]

        def packed(layout: str, read_as: str) -> Any:
            return self.fill(outputs, inputs, layout, _pieces(parts, read_as, gated, transposed))

        if self._quantize:
            return packed("INT8" if table else self._quantize, "F32"), self._quantize.lower()
        if dtype == "BF16" and self._compact:
            matrix = packed("COMPACT", dtype)
            if matrix.exceptions <= _MOST_EXCEPTIONS * outputs * inputs:
                return matrix, "bf16 (12-bit)"
            del matrix
        return packed(dtype, dtype), dtype.lower()

    def of_floats(self, matrix: Array) -> Any:
        return self.fill(len(matrix), matrix.shape[1], "F32", [matrix])

    def fill(self, outputs: int, inputs: int, layout: str, pieces: Iterable[Array]) -> Any:
        matrix = self.kernels.Matrix(outputs, inputs, self.kernels.Format[layout])
        done = 0
        rest = None
        for piece in pieces:
            if self._stopping and self._stopping.is_set():
                raise CancelledError
            rows = piece if rest is None else np.concatenate([rest, piece])
            count = len(rows) if done + len(rows) == outputs else len(rows) // PANEL * PANEL
            matrix.fill(self._pool, done, np.ascontiguousarray(rows[:count]))
            done = done + count
            rest = rows[count:] if count < len(rows) else None
        return matrix
