"""Weights of 8 or 4 bits on a GPU, and rounding to them.

A row's inputs are cut into groups of 64, and a weight is `code * step + lowest` of its group. At 4
bits a row has two planes, so that neighbouring bytes still go with neighbouring inputs:

    codes:   | low halves: the first half of the inputs;  high halves: the second half |
    ranges:  | step, lowest of group 0 | step, lowest of group 1 | ...                   in float16
"""

from dataclasses import dataclass

import torch
from torch import Tensor

GROUP = 64
_REFITS = 3


@dataclass(frozen=True)
class Quantized:
    codes: Tensor  # [outputs, inputs of a plane], uint8
    ranges: Tensor  # [outputs, groups, 2]
    inputs: int
    bits: int

    @classmethod
    def empty(cls, outputs: int, inputs: int, bits: int, device: torch.device) -> "Quantized":
        planes = 8 // bits
        groups = -(-inputs // (GROUP * planes)) * planes
        codes = torch.empty(outputs, groups // planes * GROUP, dtype=torch.uint8, device=device)
        return cls(codes, codes.new_empty(outputs, groups, 2, dtype=torch.float16), inputs, bits)

    def fill(self, first: int, rows: Tensor) -> None:
        """Round each group between its extremes, then refit its range by least squares."""
        missing = self.ranges.shape[1] * GROUP - self.inputs
        padded = torch.cat([rows, rows[:, -1:].expand(-1, missing)], 1)
        weights = padded.float().unflatten(1, (-1, GROUP))
        top = 2**self.bits - 1

        def codes_for(step: Tensor, lowest: Tensor) -> Tensor:
            return torch.round((weights - lowest) / step.clamp(min=1e-20)).clamp(0, top)

        lowest, highest = weights.aminmax(dim=2, keepdim=True)
        step = (highest - lowest) / top
        for _ in range(_REFITS):
            codes = codes_for(step, lowest)
            centred = codes - codes.mean(2, keepdim=True)
            spread = centred.square().sum(2, keepdim=True).clamp(min=1e-20)
            step = (centred * weights).sum(2, keepdim=True) / spread
            lowest = (weights - codes * step).mean(2, keepdim=True)
        ranges = torch.cat([step, lowest], 2).half()
        codes = codes_for(*ranges.float().split(1, 2)).byte().flatten(1)
        if self.bits == 4:
            low, high = codes.chunk(2, 1)
            codes = low | high << 4
        self.codes[first : first + len(rows)] = codes
        self.ranges[first : first + len(rows)] = ranges

    def rows(self, index: Tensor | slice) -> Tensor:
        """Some outputs' weights, in float32."""
        codes = self.codes[index]
        if self.bits == 4:
            codes = torch.cat([codes & 15, codes >> 4], 1)
        step, lowest = self.ranges[index].float().split(1, 2)
        weights = torch.addcmul(lowest, codes.view(len(codes), -1, GROUP), step)
        return weights.flatten(1)[:, : self.inputs]
