"""Fusing tensors and streaming them into the kernels' matrices, a few megabytes at a time."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from causeway.base.options import Options
from causeway.checkpoint import four_bit
from causeway.checkpoint.tensors import Tensor, convert

PANEL = 32  # outputs; see csrc/panel.h
_READ_WEIGHTS = 2**21
_DRAFT_TRIES = 2  # of each group's scale. A self-draft is wanted soon, and only has to guess.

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
    """Return the whole numbers that fit a 4-bit table best, and what one of them is worth.

    Of equally good ones it takes the smallest, which multiply faster.
    """
    table = four_bit.TABLES[dtype]
    units = np.abs(table).max() / np.arange(8, 128)[:, None]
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
        is_draft: bool = False,
    ) -> None:
        """`earlier` holds matrices that were packed with the same options."""
        self._stopping = stopping
        self._is_draft = is_draft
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

    def pack(
        self, parts: Sequence[Tensor], gated: bool = False, table: bool = False, precise: int = 0
    ) -> Any:
        """Under int4, a `table` of tokens and the last `precise` outputs keep 8 bits."""
        if (key := tuple(parts)) not in self.packed:  # a tied head is there already
            made = self._earlier.get(key) or self.pack_anew(parts, gated, table, precise)
            self.packed[key] = made
        return self.packed[key][0]

    def pack_anew(
        self, parts: Sequence[Tensor], gated: bool, table: bool, precise: int = 0
    ) -> tuple[Any, str]:
        """Return a matrix, and the name of its format."""
        stored = {part.dtype for part in parts}
        dtype = stored.pop() if len(stored) == 1 else "F32"
        outputs = sum(part.shape[0] + (-part.shape[0] % PANEL if gated else 0) for part in parts)
        inputs = parts[0].shape[1]
        rounding = self.kernels.Rounding()
        rounding.precise_from = outputs - precise if precise else 2**31 - 1
        rounding.tries = _DRAFT_TRIES if self._is_draft else rounding.tries

        def packed(layout: str, read_as: str) -> Any:
            matrix = self._matrix(outputs, inputs, layout, read_as, rounding)
            if not self._read_into(matrix, parts, read_as, gated):
                self._fill(matrix, _pieces(parts, read_as, gated))
            return matrix

        if dtype in four_bit.TABLES and not self._exact:
            rounding.levels, unit = _levels(dtype)
            matrix = self._matrix(outputs, inputs, "SAVED4", "SAVED4", rounding)
            self._fill(matrix, (_in_units(piece, unit) for piece in _pieces(parts, dtype, gated)))
            return matrix, dtype.lower()
        dtype = self._rounded_to or ("F32" if dtype in four_bit.TABLES else dtype)
        if self._quantize:
            layout = "INT8" if table and not self._is_draft else self._quantize
            return packed(layout, dtype), self._quantize.lower()
        if dtype == "BF16" and self._compact:
            matrix = packed("COMPACT", dtype)
            if matrix.exceptions <= _MOST_EXCEPTIONS * outputs * inputs:
                return matrix, "bf16 (12-bit)"
            del matrix
        return packed(dtype, dtype), dtype.lower()

    def of_floats(self, rows: Array) -> Any:
        matrix = self._matrix(len(rows), rows.shape[1], "F32", "F32", self.kernels.Rounding())
        self._fill(matrix, [rows])
        return matrix

    def _matrix(self, outputs: int, inputs: int, layout: str, source: str, rounding: Any) -> Any:
        formats = self.kernels.Format
        return self.kernels.Matrix(outputs, inputs, formats[layout], formats[source], rounding)

    def _check_wanted(self) -> None:
        if self._stopping and self._stopping.is_set():
            raise CancelledError

    def _read_into(self, matrix: Any, parts: Sequence[Tensor], dtype: str, gated: bool) -> bool:
        """Let the kernels read the rows from their files. Return False if they cannot."""
        self._check_wanted()
        with ExitStack() as files:
            places = [part.open_rows(files) for part in parts if part.dtype == dtype]
            found = [rows + 1 for rows in places if rows is not None]  # so that padding becomes -1
            if len(found) == len(parts):
                matrix.fill_from_files(self._pool, 0, fuse(found, gated) - 1)
        return len(found) == len(parts)

    def _fill(self, matrix: Any, pieces: Iterable[Array]) -> None:
        done = 0
        rest = None
        for piece in pieces:
            self._check_wanted()
            rows = piece if rest is None else np.concatenate([rest, piece])
            count = len(rows) if done + len(rows) == matrix.outputs else len(rows) // PANEL * PANEL
            matrix.fill(self._pool, done, np.ascontiguousarray(rows[:count]))
            done = done + count
            rest = rows[count:] if count < len(rows) else None
