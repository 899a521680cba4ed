"""How good each confidence is on held-out problems, as one page of HTML."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np
from numpy.typing import NDArray

from causeway.math.calibration import Calibration, Floats, Signals

_BINS = 10
_RESAMPLES = 500
_SIGNALS = {
    "agreement": "agreement",
    "answer-token probability": "answer_probability",
    "stated confidence": "stated_confidence",
}


def _bins(confidence: Floats) -> NDArray[np.int64]:
    return np.minimum((confidence * _BINS).astype(np.int64), _BINS - 1)


def brier(confidence: Floats, right: Floats) -> float:
    return float(np.mean((confidence - right) ** 2))


def calibration_error(confidence: Floats, right: Floats) -> float:
    """The gap between confidence and accuracy in ten equal bins, weighted by their sizes."""
    return float(np.abs(np.bincount(_bins(confidence), confidence - right)).sum() / len(right))


def auroc(confidence: Floats, right: Floats) -> float:
    """The chance that a right answer outranks a wrong one. A tie counts as half."""
    wrong = np.sort(confidence[right == 0])
    others = confidence[right == 1]
    beaten = np.searchsorted(wrong, others, "left") + np.searchsorted(wrong, others, "right")
    return float(beaten.mean() / 2 / len(wrong)) if len(wrong) and len(others) else np.nan


METRICS = {"Brier score": brier, "calibration error": calibration_error, "AUROC": auroc}


def with_interval(
    metric: Callable[[Floats, Floats], float], confidence: Floats, right: Floats
) -> tuple[float, float, float]:
    """The value, and its 95% bootstrap interval."""
    draws = np.random.default_rng(0).integers(0, len(right), (_RESAMPLES, len(right)))
    low, high = np.nanpercentile([metric(confidence[d], right[d]) for d in draws], [2.5, 97.5])
    return metric(confidence, right), low, high


@dataclass(frozen=True)
class Judged:
    name: str
    metrics: dict[str, tuple[float, float, float]]
    reliability: list[tuple[float, float, int]]  # each bin's confidence, accuracy and size
    coverage: list[tuple[float, float]]  # the share answered at each threshold, and its accuracy
    confidence: Floats

    def gain_over(self, other: "Judged", right: Floats) -> tuple[float, float, float]:
        """How much lower its Brier score is, paired problem by problem."""
        gains = (other.confidence - right) ** 2 - (self.confidence - right) ** 2
        return with_interval(lambda drawn, _: float(drawn.mean()), gains, right)

    @classmethod
    def of(cls, name: str, confidence: Floats, right: Floats) -> "Judged":
        bins = [_bins(confidence) == index for index in np.unique(_bins(confidence))]
        kept = [confidence >= threshold for threshold in np.unique(confidence)]
        return cls(
            name,
            {title: with_interval(metric, confidence, right) for title, metric in METRICS.items()},
            [(confidence[b].mean(), right[b].mean(), int(b.sum())) for b in bins],
            [(k.mean(), right[k].mean()) for k in kept],
            confidence,
        )


def judge(
    fit: Calibration, base_rate: float, replies: Sequence[Signals], right: Floats
) -> list[Judged]:
    """Where a reply lacks a signal, the base rate stands in for it."""
    signals = {"calibrated": fit.predict(replies)}
    for name, key in _SIGNALS.items():
        signals[name] = np.array([base_rate if r.get(key) is None else r[key] for r in replies])
    signals["base rate"] = np.full(len(right), base_rate)
    return [Judged.of(name, values, right) for name, values in signals.items()]


def render(model: str, fit: Calibration, fitted: int, right: Floats, judged: list[Judged]) -> str:
    source = Path(__file__).with_suffix(".html").read_text("utf-8")
    accuracy = with_interval(lambda _, right: float(right.mean()), right, right)
    template: jinja2.Template = jinja2.Template(source, autoescape=True, trim_blocks=True)
    return template.render(
        model=model,
        settings=fit.settings,
        fitted=fitted,
        held_out=len(right),
        accuracy=accuracy,
        gain=judged[0].gain_over(judged[1], right),
        judged=judged,
    )
