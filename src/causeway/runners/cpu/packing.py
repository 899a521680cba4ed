"""Fusing tensors and streaming them into the kernels' matrices, a few megabytes at a time."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from causeway.base.options import Options
from causeway.checkpoint import four_bit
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


def _pieces(parts: Sequence[Tensor], dtype: str, gated: bool) -> Iterator[Array]:
    """The rows of the fused matrix, in order."""
    count = max(1, _READ_WEIGHTS // parts[0].shape[1] // PANEL) * PANEL
    for group in [parts] if gated else [[part] for part in parts]:
        for row in range(0, group[0].shape[0], count):
            read = [convert(part.read(row, row + count), part.dtype, dtype) for part in group]
            yield fuse(read, gated) if gated else read[0]


def _levels(dtype: str) -> tuple[list[int], float]:
    """Return the whole numbers that fit a 4-bit table best, and what one of them is worth."""
    table = four_bit.TABLES[dtype]
    units = np.abs(table).max() / np.arange(127, 63, -1)[:, None]
    levels = np.round(table / units)
    best = np.square(levels * units - table).sum(1).round(12).argmin()
    return levels[best].astype(int).tolist(), float(units[best, 0])


def _in_units(records: Array, unit: float) -> Array:
    records = np.array(records)
    records.view(four_bit.RECORD)["scale"] *= unit
    return records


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
        self._exact = options.dtype == "float32"
        self._quantize = options.quantize and options.quantize.upper()
        self._compact = compacts(kernels, options)
        self._earlier = earlier or {}
        self.packed: Packed = {}

    @property
    def formats(self) -> set[str]:
        return {name for _, name in self.packed.values()}

    def pack(self, parts: Sequence[Tensor], gated: bool = False, table: bool = False) -> Any:
        """A `table` embeds or predicts tokens. At 4 bits those would cost the most accuracy."""
        if (key := tuple(parts)) not in self.packed:  # a tied head is there already
            self.packed[key] = self._earlier.get(key) or self.pack_anew(parts, gated, table)
        return self.packed[key][0]

    def pack_anew(self, parts: Sequence[Tensor], gated: bool, table: bool) -> tuple[Any, str]:
        """Return a matrix, and the name of its format."""
        stored = {part.dtype for part in parts}
        dtype = stored.pop() if len(stored) == 1 else "F32"
        outputs = sum(part.shape[0] + (-part.shape[0] % PANEL if gated else 0) for part in parts)
        inputs = parts[0].shape[1]

        def packed(layout: str, read_as: str) -> Any:
            return self.fill(outputs, inputs, layout, _pieces(parts, read_as, gated))

        if dtype in four_bit.TABLES and not self._exact:
            levels, unit = _levels(dtype)
            pieces = (_in_units(piece, unit) for piece in _pieces(parts, dtype, gated))
            return self.fill(outputs, inputs, "SAVED4", pieces, levels), dtype.lower()
        dtype = self._rounded_to or ("F32" if dtype in four_bit.TABLES else dtype)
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

    def fill(
        self,
        outputs: int,
        inputs: int,
        layout: str,
        pieces: Iterable[Array],
        levels: list[int] | None = None,
    ) -> Any:
        matrix = self.kernels.Matrix(outputs, inputs, self.kernels.Format[layout], levels)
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
