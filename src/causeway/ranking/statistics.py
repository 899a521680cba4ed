"""Figures with 95% intervals, and paired tests between two candidates on the same rows."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Values = NDArray[np.float64]  # one for each row


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def is_binary(*columns: Values) -> bool:
    return all(np.isin(values, (0, 1)).all() for values in columns)


def mean(marks: Values) -> Estimate:
    if not is_binary(marks):
        return ratio(marks, np.ones_like(marks))
    low, high = stats.binomtest(int(marks.sum()), len(marks)).proportion_ci(method="wilson")
    return Estimate(float(marks.mean()), float(low), float(high))


def ratio(sums: Values, counts: Values) -> Estimate:
    """Return the mean over tokens. Its interval counts rows, as a row's tokens are alike."""
    value, rows = float(sums.sum() / counts.sum()), len(sums)
    if rows < 2:
        return Estimate(value, value, value)
    error = stats.sem(sums - value * counts) / counts.mean()
    margin = float(stats.t.ppf(0.975, rows - 1) * error)
    return Estimate(value, value - margin, value + margin)


def p_value(a: Values, b: Values) -> float:
    """McNemar's exact test for right and wrong, and otherwise the paired t-test."""
    changes = a - b
    if not changes.any() or len(changes) < 2:
        return 1.0
    if is_binary(a, b):
        test: Any = stats.binomtest(int((changes > 0).sum()), np.count_nonzero(changes))
        return float(test.pvalue)
    return float(stats.ttest_rel(a, b).pvalue) if np.ptp(changes) else 0.0
