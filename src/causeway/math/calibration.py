"""A small model of the chance that an answer is right, and the file that holds it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from causeway.base.errors import LoadError

FILE_NAME = "causeway_calibration.json"
FORMAT = "causeway-calibration"
VERSION = 1
_FEATURES = ("agreement", "answer_log_odds", "stated_confidence", "states_confidence")
_RIDGE = 1.0  # on the weights of standardised features

Signals = Mapping[str, Any]  # a reply's agreement, answer_probability and stated_confidence
Floats = NDArray[np.float64]


def features_of(replies: Sequence[Signals]) -> Floats:
    def row(reply: Signals) -> list[float]:
        chance = min(max(reply.get("answer_probability") or 0.0, 1e-3), 1 - 1e-3)
        stated = reply.get("stated_confidence")
        return [
            reply.get("agreement") or 0.0,
            np.log(chance / (1 - chance)),
            stated or 0.0,
            stated is not None,
        ]

    return np.array([row(reply) for reply in replies], np.float64)


def logistic(x: Floats) -> Floats:
    return np.asarray((1 + np.tanh(x / 2)) / 2)


def regress(features: Floats, right: Sequence[bool]) -> tuple[float, Floats]:
    """The intercept and slopes of a ridge logistic regression, by Newton's method."""
    centre = features.mean(0)
    spread = np.where(features.std(0) > 1e-9, features.std(0), np.inf)
    x = np.column_stack([np.ones(len(features)), (features - centre) / spread])
    ridge = np.diag([1e-6, *[_RIDGE] * features.shape[1]])
    weights = np.zeros(x.shape[1])
    for _ in range(50):
        chance = logistic(x @ weights)
        curvature = x.T * (chance * (1 - chance)) @ x + ridge
        weights -= np.linalg.solve(curvature, x.T @ (chance - np.array(right)) + ridge @ weights)
    slopes = weights[1:] / spread
    return float(weights[0] - slopes @ centre), slopes


@dataclass(frozen=True)
class Calibration:
    model: str  # its fingerprint
    settings: dict[str, Any]  # of sampling and voting
    intercept: float
    weights: dict[str, float]

    @classmethod
    def fit(
        cls, replies: Sequence[Signals], right: Sequence[bool], model: str, settings: dict[str, Any]
    ) -> "Calibration":
        intercept, slopes = regress(features_of(replies), right)
        return cls(model, settings, intercept, dict(zip(_FEATURES, slopes.tolist(), strict=True)))

    def predict(self, replies: Sequence[Signals]) -> Floats:
        weights = np.array([self.weights[name] for name in _FEATURES])
        return logistic(features_of(replies) @ weights + self.intercept)

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=1)

    @classmethod
    def read(cls, path: Path) -> "Calibration":
        try:
            stored = json.loads(path.read_bytes())
            if stored["version"] > VERSION:
                raise LoadError(
                    f"{path} was written by a newer Causeway: upgrade, or calibrate again"
                )
            weights = {name: float(stored["weights"][name]) for name in _FEATURES}
            found = cls(
                stored["model"], dict(stored["settings"]), float(stored["intercept"]), weights
            )
            np.asarray_chkfinite([found.intercept, *weights.values()])
        except OSError as error:
            raise LoadError(f"cannot read the calibration {path}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError):
            raise LoadError(
                f"{path} is not a calibration: make one with `causeway calibrate`"
            ) from None
        return found
