"""The one 4-bit format: a weight is an index into a table of 16 values, times its group's scale.

A tensor whose dtype names one of the tables is read as bytes, with a record for each group:

    | 32 codes, two to a byte, the low half first | the scale, in float32 |
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

GROUP = 32
RECORD = np.dtype([("codes", np.uint8, GROUP // 2), ("scale", np.float32)])

_OWN = (-32, -25, -19, -15, -11, -8, -5, -3, 0, 3, 5, 8, 12, 16, 21, 27)  # csrc/quantized.h
_FP4 = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_MXFP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
TABLES: dict[str, NDArray[np.float32]] = {
    "INT4": np.array(_OWN, np.float32),
    "NF4": np.array(_NF4, np.float32),
    "FP4": np.array([*_FP4, *(-value for value in _FP4)], np.float32),
    "MXFP4": np.array([*_MXFP4, *(-value for value in _MXFP4)], np.float32),
}


def records(codes: NDArray[np.uint8], scales: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Join rows of packed codes with their scales, which are [rows, groups]."""
    joined = np.empty(scales.shape, RECORD)
    joined["codes"] = codes.reshape(*scales.shape, GROUP // 2)
    joined["scale"] = scales
    return joined.view(np.uint8)


def widen(rows: NDArray[Any], dtype: str) -> NDArray[np.float32]:
    groups = np.ascontiguousarray(rows).view(RECORD)
    table = TABLES[dtype]
    pairs = np.stack([np.tile(table, 16), table.repeat(16)], 1)
    values: NDArray[np.float32] = pairs[groups["codes"]] * groups["scale"][..., None, None]
    return values.reshape(len(rows), -1)
