"""How good a vote and each confidence are, judged by cross-validation on solved problems."""

import argparse
import json
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.math import is_right
from causeway.jobs.grading import known_answer
from causeway.math.calibration import Floats, features_of, logistic, regress
from causeway.math.report import METRICS, with_interval
from causeway.math.voting import Vote

FOLDS = 10


def winner(reply: dict, break_ties: bool) -> str | None:
    vote = Vote()
    for solution in reply["solutions"]:
        vote.add(solution["final_answer"], break_ties * (solution["answer_probability"] or 0.0))
    return vote.groups[0].answer if vote.groups else None


def cross_validated(features: Floats, right: Floats) -> Floats:
    """Each problem's confidence, from a fit that did not see it."""
    confidence = np.empty(len(right))
    for fold in range(FOLDS):
        held = np.arange(len(right)) % FOLDS == fold
        intercept, slopes = regress(features[~held], right[~held].tolist())
        confidence[held] = logistic(features[held] @ slopes + intercept)
    return confidence


def spelled(found: tuple[float, float, float]) -> str:
    return "{:.3f} ({:.3f} to {:.3f})".format(*found)


def mean(values: list[float]) -> str:
    return spelled(with_interval(lambda a, _: a.mean(), np.array(values), np.array(values)))


def accuracies(replies: list[dict], column: str) -> None:
    known = [known_answer(reply[column]) for reply in replies]
    alone = [
        fmean(is_right(answer, solution["final_answer"]) for solution in reply["solutions"])
        for answer, reply in zip(known, replies, strict=True)
    ]
    print(f"{len(replies)} problems. Accuracy of one sample: {mean(alone)}")
    earliest, likeliest = (
        [is_right(answer, winner(r, ties)) for answer, r in zip(known, replies, strict=True)]
        for ties in (False, True)
    )
    gain = np.subtract(likeliest, earliest, dtype=float).tolist()
    print(f"Of the vote: {mean(earliest)}. With break_ties: {mean(likeliest)}, {mean(gain)} more")


def confidences(replies: list[dict]) -> dict[str, Floats]:
    right = np.array([reply["correct"] for reply in replies], float)
    features = features_of(replies)
    fitted = {"base rate": features[:, :0], "calibrated": features}
    plain = {
        key.replace("_", " "): np.array(
            [right.mean() if r[key] is None else r[key] for r in replies]
        )
        for key in ("agreement", "answer_probability", "stated_confidence")
    }
    return plain | {name: cross_validated(x, right) for name, x in fitted.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("solutions", type=Path, help="JSONL from `calibrate --return-solutions`")
    parser.add_argument("--answer-column", default="answer")
    args = parser.parse_args()

    replies = list(map(json.loads, args.solutions.read_text().splitlines()))
    accuracies(replies, args.answer_column)
    right = np.array([reply["correct"] for reply in replies], float)
    found = confidences(replies)
    errors = {name: (confidence - right) ** 2 for name, confidence in found.items()}
    print("", "confidence", *METRICS, "Brier over agreement's", "over calibrated's", "", sep=" | ")
    for name, confidence in found.items():
        cells = [with_interval(metric, confidence, right) for metric in METRICS.values()]
        cells += [
            with_interval(
                lambda ours, theirs: ours.sum() / theirs.sum(), errors[name], errors[other]
            )
            for other in ("agreement", "calibrated")
        ]
        print("", name, *map(spelled, cells), "", sep=" | ")


if __name__ == "__main__":
    main()
