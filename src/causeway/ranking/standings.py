"""The candidates in order, as lines for a terminal, as JSON and as one page of HTML."""

import functools
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from causeway.base import pages
from causeway.base.errors import CausewayError
from causeway.jobs.references import Example
from causeway.jobs.rows import Row, as_text
from causeway.ranking import statistics
from causeway.ranking.candidates import Candidate
from causeway.ranking.metrics import METRICS, Metric, Result, label_of
from causeway.ranking.statistics import Estimate, Values

MARK = "causeway-evaluation"
_SIGNIFICANT = 0.05
_OTHER = "(another reply)"
_MOST_SHOWN = 200


@dataclass(frozen=True, eq=False)
class Entry:
    candidate: Candidate
    results: list[Result]
    marks: Values | None  # a row that failed has 0
    losses: Values  # summed over each reference's tokens, for the rows that no candidate failed
    loss: Estimate
    accuracy: Estimate | None


class Standings:
    def __init__(
        self,
        results: dict[Candidate, list[Result]],
        rows: Sequence[tuple[Row, Example | None]],
        metric: Metric,
        by_loss: bool,
    ) -> None:
        self.rows, self.metric = rows, metric
        self.by_loss = by_loss or metric.mark is None
        by_row = zip(*results.values(), strict=True)
        failures = [next((one["error"] for one in row if "error" in one), None) for row in by_row]
        self.errors = list(filter(None, failures))
        self._scored = [n for n, failure in enumerate(failures) if not failure]
        if not self._scored:
            raise CausewayError(f"no row could be scored; {self.errors[0]}")
        self.entries = [self._entry(*pair) for pair in results.items()]
        self.ranked = sorted(
            self.entries,
            key=lambda e: (
                0 if self.by_loss or not e.accuracy else -e.accuracy.value,
                e.loss.value,
            ),
        )
        self.best = self.ranked[0]
        self.base = next((one for one in self.entries if one.candidate.is_base), None)

    def _entry(self, candidate: Candidate, results: list[Result]) -> Entry:
        marks = None
        if mark := self.metric.mark:
            pairs = zip(self.rows, results, strict=True)
            given = (e and "error" not in r and mark(e, r, row) for (row, e), r in pairs)
            marks = np.array([value or 0 for value in given], float)
        losses, tokens = (
            np.array([results[n][key] for n in self._scored], float) for key in ("loss", "tokens")
        )
        accuracy = None if marks is None else statistics.mean(marks)
        return Entry(candidate, results, marks, losses, statistics.ratio(losses, tokens), accuracy)

    def tests(self, entry: Entry) -> dict[str, float]:
        """Return the p-value of each of its differences from the best."""
        found = {"loss": statistics.p_value(entry.losses, self.best.losses)}
        if entry.marks is not None and self.best.marks is not None:
            found["accuracy"] = statistics.p_value(entry.marks, self.best.marks)
        return found

    def verdict(self, entry: Entry) -> str:
        if entry is self.best:
            return "best"
        tests = self.tests(entry)
        p = tests["loss" if self.by_loss else "accuracy"]
        if p < _SIGNIFICANT:
            return f"worse (p = {p:.2g})"
        verdict = f"too close to call on {len(self.rows)} rows (p = {p:.2g})"
        if tests["loss"] < _SIGNIFICANT:
            side = "higher" if entry.loss.value > self.best.loss.value else "lower"
            verdict += f", but its loss is {side}"
        return verdict

    def shown(self, entry: Entry) -> tuple[str, str]:
        loss = "{:.4f} ({:.4f} to {:.4f})".format(*entry.loss)
        if entry.accuracy is None or entry.marks is None:
            return loss, ""
        form = "{:.1%}" if statistics.is_binary(entry.marks) else "{:.3f}"
        return loss, f"{form} ({form} to {form})".format(*entry.accuracy)

    def text(self) -> Iterator[str]:
        table = [("", "loss", "accuracy" * bool(self.metric.mark), "")]
        table += [(e.candidate.name, *self.shown(e), self.verdict(e)) for e in self.ranked]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        yield from ("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table)
        by = "loss" if self.by_loss else f"accuracy ({self.metric.title})"
        yield f"\nThe best by {by} is {self.best.candidate.name}."

    def as_json(self) -> dict[str, Any]:
        def one(entry: Entry) -> dict[str, Any]:
            candidate = entry.candidate
            return {
                "name": candidate.name,
                "path": candidate.adapter or candidate.model,
                "step": candidate.step,
                "loss": entry.loss._asdict(),
                "accuracy": entry.accuracy and entry.accuracy._asdict(),
                "p_values": self.tests(entry),
                "verdict": self.verdict(entry),
            }

        counts = {"rows": len(self.rows), "failed_rows": len(self.errors)}
        found = list(map(one, self.ranked))
        return {"best": found[0]["path"], "metric": self.metric.title, **counts, "ranking": found}

    def confusion(self) -> tuple[list[str], list[tuple[str, list[int]]]] | None:
        """Return the best candidate's labels, and how often each was given for each reference."""
        if self.metric is not METRICS["labels"]:
            return None
        pairs = [
            (label_of(example.text), label_of(result.get("reply", "")))
            for (_, example), result in zip(self.rows, self.best.results, strict=True)
            if example
        ]
        labels = sorted({known for known, _ in pairs})
        counts = Counter((known, given if given in labels else _OTHER) for known, given in pairs)
        columns = [*labels, _OTHER]
        return columns, [(known, [counts[known, given] for given in columns]) for known in labels]

    def changed(self, sign: int) -> list[tuple[int, str, str, str, str]]:
        """Return the rows on which the best beats the base, or for a `sign` of -1 loses to it."""
        base, best = self.base, self.best
        if base is None or base.marks is None or best.marks is None:
            return []
        found = []
        for n in np.flatnonzero(np.sign(best.marks - base.marks) == sign).tolist():
            row, example = self.rows[n]
            assert example is not None
            known = json.dumps(example.calls) if example.calls else example.text
            replies = (_reply(entry.results[n]) for entry in (base, best))
            found.append((row.line, _last_words(example), known, next(replies), next(replies)))
        return found

    def html(self) -> str:
        steps = [entry for entry in self.entries if entry.candidate.step is not None]
        charts = {
            name: _chart([(e.candidate, getattr(e, name)) for e in steps if getattr(e, name)])
            for name in ("loss", "accuracy")
        }
        render = functools.partial(pages.render, Path(__file__).with_name("report.html"))
        return render(whole=self, charts=charts, mark=MARK, most=_MOST_SHOWN)


def _last_words(example: Example) -> str:
    prompt = example.prompt
    return prompt if isinstance(prompt, str) else as_text(prompt[-1].get("content"))


def _reply(result: Result) -> str:
    if "margin" in result and "reply" not in result:
        return f"a margin of {result['margin']:.2f}"
    return as_text(result.get("error") or result.get("tool_calls") or result.get("reply"))


def _chart(points: list[tuple[Candidate, Estimate]]) -> dict[str, Any] | None:
    """Place each point and its interval in a square of 100, with the highest at the top."""
    if len(points) < 2:
        return None
    low, high = min(e.low for _, e in points), max(e.high for _, e in points)
    last = max(candidate.step or 0 for candidate, _ in points) or 1
    placed = [
        (c, 100 * (c.step or 0) / last, [100 * (high - y) / (high - low or 1) for y in estimate])
        for c, estimate in sorted(points, key=lambda point: point[0].step or 0)
    ]
    return {"points": placed, "low": low, "high": high}
