"""A comparison, as lines for a terminal and as one page of HTML."""

import json
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from causeway.base import pages
from causeway.base.machine import format_bytes
from causeway.base.prefixes import shared_length
from causeway.compare.results import Side
from causeway.compare.verdicts import Kind, Verdict

MARK = "causeway-comparison"  # near the top of a page that may be replaced
_LONGEST = 20_000  # characters of a reply on the page: logits run to megabytes
_SHOWN = 10  # differences in the terminal


@dataclass(frozen=True)
class Comparison:
    names: tuple[str, str]
    sides: tuple[Side, Side]
    lines: list[int]  # of each payload, in the input
    payloads: list[Any]
    verdicts: list[Verdict]

    def counts(self) -> list[tuple[Kind, int]]:
        counts = Counter(verdict.kind for verdict in self.verdicts)
        return [(kind, counts[kind]) for kind in Kind if counts[kind]]

    def figures(self) -> dict[str, tuple[str, str]]:
        a, b = map(_figures, self.sides)
        return {name: (a[name] or "", b[name] or "") for name in a if a[name] or b[name]}

    def stoppages(self) -> list[str]:
        named = zip("AB", self.sides, strict=True)
        return [f"{letter} stopped: {side.stopped}" for letter, side in named if side.stopped]

    def text(self) -> Iterator[str]:
        yield from (f"{letter} is {name}" for letter, name in zip("AB", self.names, strict=True))
        yield from self.stoppages()
        yield ""
        explained = [
            pair for pair in zip(self.lines, self.verdicts, strict=True) if pair[1].details
        ]
        explained.sort(key=lambda pair: pair[1].kind.passes)
        for line, verdict in explained[:_SHOWN]:
            yield f"line {line}: {verdict.kind.value}"
            yield from (f"  {detail}" for detail in verdict.details)
        if len(explained) > _SHOWN:
            yield f"and {len(explained) - _SHOWN} more, on the page"
        yield from [""] * bool(explained)
        yield from (
            f"{count} of {len(self.verdicts)} {kind.value}" for kind, count in self.counts()
        )
        yield ""
        for name, (a, b) in {"": ("A", "B"), **self.figures()}.items():
            yield f"{name:<18}{a:>12}{b:>12}"

    def html(self) -> str:
        rows = []
        for index, verdict in enumerate(self.verdicts):
            answers = [side.answers[index] for side in self.sides]
            a, b = (
                one.error or _shown(one.reply, verdict.kind is not Kind.SHAPE) for one in answers
            )
            at = _LONGEST + 1 if verdict.kind is Kind.EQUAL else shared_length(a, b)
            replies = [(text[:at], text[at:]) for text in (a, b)]
            rows.append((self.lines[index], _shown(self.payloads[index]), verdict, replies))
        return pages.render(
            Path(__file__).with_name("report.html"), whole=self, rows=rows, mark=MARK
        )


def _figures(side: Side) -> dict[str, str | None]:
    answered = [answer for answer in side.answers if not answer.error]
    times = [answer.seconds for answer in answered]
    tokens = sum(len(trace.tokens) for answer in answered for trace in answer.traces)
    return {
        "start-up": f"{side.start_seconds:.1f} s",
        "median latency": f"{statistics.median(times):.3f} s" if times else None,
        "longest latency": f"{max(times):.3f} s" if times else None,
        "tokens a second": f"{tokens / sum(times):.1f}" if tokens else None,
        "peak memory": format_bytes(side.peak_memory) if side.peak_memory else None,
        "peak GPU memory": format_bytes(side.peak_gpu_memory) if side.peak_gpu_memory else None,
        "perplexity": f"{side.perplexity:.3f}" if side.perplexity else None,
    }


def _shown(value: Any, bare: bool = True) -> str:
    """If `bare`, a text that stands alone in its lists and objects is shown as text."""
    inner = value
    while isinstance(inner, list | dict) and len(inner) == 1:
        (inner,) = inner.values() if isinstance(inner, dict) else inner
    text = (
        inner
        if bare and isinstance(inner, str)
        else json.dumps(value, indent=1, ensure_ascii=False, default=str)
    )
    return text[:_LONGEST] + "…" * (len(text) > _LONGEST)
