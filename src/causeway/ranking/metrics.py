"""The kinds of accuracy, and which of them suits a test set."""

import json
import math
import numbers
import runpy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from causeway.base.errors import CausewayError, brief, unknown
from causeway.handlers.loading import describe
from causeway.jobs.grading import known_answer
from causeway.jobs.references import Example
from causeway.jobs.rows import FENCE, Row
from causeway.math.answers import read_solution
from causeway.math.equality import as_number, equal

Result = Mapping[str, Any]  # a record of `EvalTask`
_MOST_LABELS = 50
_LONGEST_LABEL = 40


@dataclass(frozen=True)
class Metric:
    title: str
    mark: Callable[[Example, Result, Row], float] | None  # None measures only the loss
    least_tokens: int | None = 16  # that a reply is allowed. None if it needs no reply.


def label_of(text: str) -> str:
    return text.strip().strip(".\"'").casefold()


def _parsed(text: object) -> Any:
    """Return a JSON text's value, or NaN, which equals nothing."""
    if not isinstance(text, str):
        return text or {}
    try:
        return json.loads(text.strip().removeprefix(f"{FENCE}json").strip("`"))
    except (ValueError, RecursionError):
        return float("nan")


def _same_json(a: Any, b: Any) -> bool:
    """Python takes True for 1, and JSON does not."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same_json(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same_json, a, b))
    return bool(a == b) and isinstance(a, bool) == isinstance(b, bool)


def _calls(calls: Sequence[Mapping[str, Any]]) -> list[Any]:
    found = [[call["name"], _parsed(call["arguments"])] for call in calls]
    return sorted(found, key=lambda call: json.dumps(call, sort_keys=True))


def _same_answer(example: Example, reply: str) -> bool:
    found = known_answer(reply) if "####" in reply.rstrip("# \n") else read_solution(reply).answer
    return bool(equal(known_answer(example.text), found or reply.strip()))


METRICS = {
    "labels": Metric("labels", lambda e, r, _: label_of(r["reply"]) == label_of(e.text)),
    "exact": Metric("exact text", lambda e, r, _: r["reply"].strip() == e.text.strip()),
    "math": Metric("a math answer", lambda e, r, _: _same_answer(e, r["reply"]), 512),
    "json": Metric("equal JSON", lambda e, r, _: _same_json(_parsed(r["reply"]), _parsed(e.text))),
    "tools": Metric(
        "equal tool calls",
        lambda e, r, _: _same_json(_calls(r["tool_calls"]), _calls(e.calls)),
        256,
    ),
    "preference": Metric("the preferred reply", lambda _, r, __: r.get("margin", 0) > 0, None),
    "loss": Metric("the loss alone", None, None),
}


def suitable(examples: Sequence[Example]) -> str:
    texts = [example.text for example in examples]
    labels = set(map(label_of, texts))
    if all(example.rejected for example in examples):
        return "preference"
    if not any(example.prompt for example in examples):
        return "loss"
    if any(example.calls for example in examples):
        return "tools"
    if all(isinstance(_parsed(text), dict | list) for text in texts):
        return "json"
    if len(labels) <= min(_MOST_LABELS, len(texts) / 2) and max(map(len, labels)) <= _LONGEST_LABEL:
        return "labels"
    worked = ("####" in t or "\\boxed" in t or as_number(t.strip()) is not None for t in texts)
    return "math" if all(worked) else "exact"


def named(name: str) -> Metric:
    """Return a built-in metric, or a user's `file.py:function`."""
    file, _, function = name.rpartition(":")
    if not file.endswith(".py"):
        if name not in METRICS:
            others = f"There are {', '.join(METRICS)}, and file.py:function"
            raise CausewayError(f"{unknown('metric', name, METRICS)} {others}")
        return METRICS[name]
    try:
        own = runpy.run_path(file)[function]
    except Exception as error:
        raise CausewayError(f"cannot load {name} ({describe(error)}): check both names") from None

    def mark(example: Example, result: Result, row: Row) -> float:
        try:
            value = own(result["reply"], example.text, row.fields)
        except Exception as error:
            raise CausewayError(f"{name} raised {describe(error)} on line {row.line}") from None
        value = value.item() if hasattr(value, "item") else value
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise CausewayError(
                f"{name} must return a number, got {brief(value)} on line {row.line}"
            )
        return float(value)

    return Metric(name, mark, 256)
