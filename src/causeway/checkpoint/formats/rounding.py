"""`load_in_4bit`: the weights that bitsandbytes would make of a matrix, without bitsandbytes.

An adapter from QLoRA was trained on exactly these. Only programs that have torch ask for them.
"""

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from causeway.checkpoint import four_bit
from causeway.checkpoint.formats.quantized import Nibbles, nibbles_dtype
from causeway.checkpoint.names import short_name
from causeway.checkpoint.tensors import Tensor, convert

_BLOCK = 64  # weights that share a scale
_SCALE_BLOCK = 256  # scales that share a scale, with double quantisation
_READ_ROWS = 1024  # a multiple of the block, so that no block is cut


def _scale_table() -> NDArray[np.float32]:
    """Return bitsandbytes' dynamic 8-bit type, whose values double with each power of ten."""
    edges = (np.linspace(0.1, 1, 2**power + 1, dtype=np.float32) for power in range(7))
    sizes = np.concatenate([(e[:-1] + e[1:]) / 2 * 10.0 ** (n - 6) for n, e in enumerate(edges)])
    return np.sort(np.array([*sizes, *-sizes, 0, 1], np.float32))


def _nearest(values: NDArray[Any], table: NDArray[Any], block: int) -> tuple[Any, Any]:
    """Return each value's index in a table, and the largest size in each block."""
    import torch

    padded = torch.nn.functional.pad(torch.from_numpy(values), (0, -len(values) % block))
    blocks = padded.view(-1, block)
    scales = blocks.abs().amax(1, keepdim=True)
    ordered, order = torch.from_numpy(table).sort()
    scaled = blocks * (1 / scales.clamp(min=1e-38))
    places = torch.bucketize(scaled, (ordered[:-1] + ordered[1:]) / 2, out_int32=True)
    return order.byte()[places].flatten().numpy(), scales.flatten().numpy()


@functools.lru_cache(2)  # a gate's rows and its values' are read in turns
def _round(source: Tensor, kind: str, twice: bool) -> tuple[NDArray[Any], NDArray[Any]]:
    packed, found = [], []
    for row in range(0, source.shape[0], _READ_ROWS):
        values = convert(source.read(row, row + _READ_ROWS), source.dtype, "F32")
        codes, scales = _nearest(values.reshape(-1), four_bit.TABLES[kind], _BLOCK)
        packed.append(codes[::2] << 4 | codes[1::2])
        found.append(scales)
    scales = np.concatenate(found)
    if twice:
        table, mean = _scale_table(), scales.mean()
        codes, outer = _nearest(scales - mean, table, _SCALE_BLOCK)
        scales = (table[codes] * outer.repeat(_SCALE_BLOCK))[: len(scales)] + mean
    return np.concatenate(packed), scales


@dataclass(frozen=True)
class _Part(Tensor):
    """One of the three tensors that bitsandbytes would save: codes, scales or the table."""

    source: Tensor
    kind: str
    twice: bool
    index: int

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        parts = (*_round(self.source, self.kind, self.twice), four_bit.TABLES[self.kind])
        return parts[self.index][start:stop]


@dataclass(frozen=True)
class Rounding:
    """A `BitsAndBytesConfig` that asks for 4 bits."""

    settings: Mapping[str, Any]
    exact: bool  # the weights are widened to float32 again

    def apply(self, module: str, matrix: Tensor) -> Tensor:
        skipped = self.settings.get("llm_int8_skip_modules") or ()
        patterns = (rf"(?:{name})((?<=\.)|(?=\.|$))|.*{name}$" for name in map(short_name, skipped))
        if (
            any(re.match(pattern, module) for pattern in patterns)
            or matrix.dtype in four_bit.TABLES
        ):
            return matrix
        kind = str(self.settings.get("bnb_4bit_quant_type") or "fp4").upper()
        twice = bool(self.settings.get("bnb_4bit_use_double_quant"))
        size = math.prod(matrix.shape)
        packed, scales, table = (
            _Part(dtype, (length,), matrix, kind, twice, index)
            for index, (dtype, length) in enumerate(
                [("U8", size // 2), ("F32", size // _BLOCK), ("F32", 16)]
            )
        )
        dtype = nibbles_dtype(kind, matrix.shape, "F32", self.exact)
        return Nibbles(dtype, matrix.shape, packed, table, scales, _BLOCK, None)
