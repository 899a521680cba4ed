"""What a step costs on this runner, by its number of rows, and so what a draft token is worth."""

import statistics
from collections import deque

_SAMPLES = 5  # of each size of step
_LIFETIME = 300  # steps, after which a timing is forgotten, so that a bad one cannot last
_SHORTEST = 0.002  # seconds. A shorter step is mostly noise, and is not measured.
_MOST_ROWS = 64
_SAFETY = 2  # a token must be this much likelier than would just pay for its row


class StepCosts:
    """Where nothing has been measured, a step costs `overhead_rows + rows` of some unit."""

    def __init__(self, overhead_rows: float) -> None:
        self._overhead_rows = overhead_rows
        self._timings: dict[int, deque[float]] = {}
        self._last_seen: dict[int, int] = {}
        self._medians: dict[int, float] = {}
        self._steps = 0

    @property
    def is_measured(self) -> bool:
        return bool(self._medians)

    def record(self, rows: int, seconds: float) -> None:
        if seconds < _SHORTEST or rows > _MOST_ROWS:
            return
        self._steps += 1
        self._last_seen[rows] = self._steps
        self._timings.setdefault(rows, deque(maxlen=_SAMPLES)).append(seconds)
        self._medians[rows] = statistics.median_low(self._timings[rows])
        for stale in [n for n, step in self._last_seen.items() if self._steps - step > _LIFETIME]:
            del self._timings[stale], self._last_seen[stale], self._medians[stale]

    def of(self, rows: int) -> float:
        """Return the cost of a step of `rows`, scaled from the nearest measured size."""
        nearest = min(self._medians, key=lambda known: abs(known - rows), default=None)
        if nearest is None:
            return self._overhead_rows + rows
        return (
            self._medians[nearest] * (self._overhead_rows + rows) / (self._overhead_rows + nearest)
        )

    def of_one_more(self, rows: int) -> float:
        """Return the cost of one more row. Timings are noisy, so the estimate counts for half."""
        estimate = self.of(rows) / (self._overhead_rows + rows)
        measured = self.of(rows + 1) - self.of(rows)
        return (estimate + min(max(measured, 0), 2 * estimate)) / 2

    def min_chance(self, sequences: int, rows: int) -> float:
        """Return how likely a draft token must be to pay for one more row in a step."""
        return min(0.9, _SAFETY * sequences * self.of_one_more(rows) / self.of(sequences))
