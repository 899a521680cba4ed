"""Weights of 8 or 4 bits on a GPU, and rounding to them.

A row's inputs are cut into groups of 32, each with a scale. At 8 bits a weight is its code times
that scale, and at 4 bits its code is an index into a table (see `checkpoint/four_bit.py`). A 4-bit
row has two planes, so that neighbouring bytes still go with neighbouring inputs:

    codes:   | low halves: the first half of the inputs;  high halves: the second half |
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from causeway.checkpoint.four_bit import GROUP, TABLES

# Where a group's largest weight is put among the levels. The try with the least error wins.
_PEAKS = (-34.8, -32.0, -29.2)


@dataclass(frozen=True)
class Quantized:
    codes: Tensor  # [outputs, inputs of a plane], uint8
    scales: Tensor  # [outputs, groups], float16
    table: Tensor | None  # [16], float32; None at 8 bits
    inputs: int
    kind: str

    @classmethod
    def empty(cls, outputs: int, inputs: int, kind: str, device: torch.device) -> "Quantized":
        """`kind` is INT8, or the name of a 4-bit table."""
        table = None if kind == "INT8" else torch.from_numpy(TABLES[kind]).to(device)
        planes = 1 if table is None else 2
        groups = -(-inputs // (GROUP * planes)) * planes
        codes = torch.empty(outputs, groups // planes * GROUP, dtype=torch.uint8, device=device)
        scales = codes.new_empty(outputs, groups, dtype=torch.float16)
        return cls(codes, scales, table, inputs, kind)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice) -> "Quantized":
        return replace(self, codes=self.codes[rows], scales=self.scales[rows])

    def fill(self, first: int, rows: Tensor) -> None:
        """Take rows of weights, which are rounded, or of 4-bit records, which are kept."""
        if rows.dtype == torch.uint8:
            groups = rows.view(len(rows), -1, GROUP // 2 + 4)
            packed, scales = groups[..., :-4], groups[..., -4:].contiguous().view(torch.float32)
            codes = torch.stack([packed & 15, packed >> 4], 3)
        else:
            weights = pad(rows.float(), (0, -self.inputs % GROUP)).view(len(rows), -1, GROUP)
            codes, scales = _round(weights, self.table)
        missing = self.scales.shape[1] - scales.shape[1]
        codes = pad(codes.flatten(1), (0, missing * GROUP))
        if self.table is not None:
            low, high = codes.chunk(2, 1)
            codes = low | high << 4
        self.codes[first : first + len(rows)] = codes
        self.scales[first : first + len(rows)] = pad(scales[..., 0], (0, missing))

    def rows(self, index: Tensor | slice) -> Tensor:
        """Return some outputs' weights, in float32."""
        codes = self.codes[index]
        if self.table is None:
            levels = codes.view(torch.int8)
        else:
            levels = self.table[torch.cat([codes & 15, codes >> 4], 1).int()]
        weights = levels.view(len(codes), -1, GROUP) * self.scales[index].float()[..., None]
        return weights.flatten(1)[:, : self.inputs]


def _round(weights: Tensor, table: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the codes and the scale of each group of weights."""
    peak = weights.gather(2, weights.abs().argmax(2, keepdim=True))
    if table is None:
        scales = (peak.abs() / 127).half().float()
        codes = (weights / scales.clamp(min=1e-20)).round().clamp(-127, 127)
        return codes.to(torch.int8).view(torch.uint8), scales
    tries = []
    for place in _PEAKS:
        stretched = (weights * (place / peak)).nan_to_num()
        codes = torch.bucketize(stretched, (table[:-1] + table[1:]) / 2, out_int32=True)
        levels = table[codes]
        scales = (levels * weights).sum(2, True) / levels.square().sum(2, True).clamp(min=1)
        tries.append(((levels * scales - weights).square().sum(2, True), codes.byte(), scales))
    least, codes, scales = tries[0]
    for error, other_codes, other_scales in tries[1:]:
        codes = other_codes.where(error < least, codes)
        scales = other_scales.where(error < least, scales)
        least = least.minimum(error)
    return codes, scales
