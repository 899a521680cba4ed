"""Grouping solutions by their answers, and knowing when more would not change the winner."""

import math
from dataclasses import dataclass, field

from causeway.math.equality import equal

_SETTLED = 0.95  # the chance that the leader is truly likelier than the runner-up


@dataclass
class Group:
    answer: str
    samples: list[int] = field(default_factory=list)
    weight: float = 0.0  # the sum of its samples', which decides between equal counts


@dataclass
class Vote:
    groups: list[Group] = field(default_factory=list)  # largest first, then heaviest, then earliest
    drawn: int = 0  # with those that had no answer
    timeouts: int = 0

    def add(self, answer: str | None, weight: float = 0.0) -> None:
        if answer is not None:
            group = next((group for group in self.groups if self._same(group.answer, answer)), None)
            if group is None:
                self.groups.append(group := Group(answer))
            group.samples.append(self.drawn)
            group.weight += weight
            self.groups.sort(key=lambda g: (-len(g.samples), -g.weight, g.samples[0]))
        self.drawn += 1

    @property
    def winners(self) -> list[int]:
        return self.groups[0].samples if self.groups else []

    @property
    def agreement(self) -> float:
        return len(self.winners) / self.drawn

    def is_settled(self, most: int) -> bool:
        lead = len(self.winners)
        second = len(self.groups[1].samples) if self.groups[1:] else 0
        if lead - second > most - self.drawn or self.drawn >= most:
            return True
        # Beta(lead + 1, second + 1) above one half, which is a binomial sum.
        trials = lead + second + 1
        return bool(sum(math.comb(trials, k) for k in range(lead + 1)) / 2**trials >= _SETTLED)

    def _same(self, a: str, b: str) -> bool:
        verdict = equal(a, b)
        self.timeouts += verdict is None
        return bool(verdict)
