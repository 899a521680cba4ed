"""The math path: verdicts on recorded solutions, voting, early stopping and a wave's cost."""

import argparse
import json
import statistics
from pathlib import Path

from benchmarks.overheads import paired, seconds
from benchmarks.shapes import SMOLLM2
from causeway import MathHandler
from causeway.jobs.grading import known_answer
from causeway.math.answers import read_solution
from causeway.math.equality import equal
from causeway.math.voting import Vote

Problem = tuple[str, list[str | None], list[float]]  # the known answer; each sample's, and its cost


def is_right(known: str, answer: str | None) -> bool:
    return answer is not None and bool(equal(known, answer))


def voting(problems: list[Problem]) -> None:
    single = statistics.fmean(is_right(known, a) for known, answers, _ in problems for a in answers)
    print(f"{len(problems)} problems. One sample: {single:.1%} right")
    for wave in (8, 4, 2):
        right = spent = 0
        for known, answers, costs in problems:
            vote = Vote()
            while not vote.drawn or not vote.is_settled(len(answers)):
                for answer in answers[vote.drawn : vote.drawn + wave]:
                    vote.add(answer)
            right += is_right(known, vote.groups[0].answer if vote.groups else None)
            spent += sum(costs[: vote.drawn])
        share = spent / sum(sum(costs) for *_, costs in problems)
        print(f"Waves of {wave}: {right / len(problems):.1%} right, at {share:.0%} of the cost")


def recorded(path: Path) -> None:
    problems = []
    differences = 0
    for row in map(json.loads, path.read_text().splitlines()):
        answers = [read_solution(response).answer for response in row["responses"]]
        problems.append((row["answer"], answers, list(map(len, row["responses"]))))
        for answer, theirs, verdict in zip(answers, row["extracted"], row["correct"], strict=True):
            if is_right(row["answer"], answer) != verdict:
                differences += 1
                print(f"known {row['answer']!r}, ours {answer!r}, theirs {theirs!r}: {verdict}")
    print(f"{differences} of {8 * len(problems)} verdicts differ")
    voting(problems)


def replayed(path: Path) -> None:
    problems = []
    for row in map(json.loads, path.read_text().splitlines()):
        answers = {sample: vote["answer"] for vote in row["votes"] for sample in vote["samples"]}
        problems.append((known_answer(row["target"]), [answers.get(n) for n in range(8)], [1] * 8))
    voting(problems)


def wave_cost() -> None:
    handler = MathHandler(SMOLLM2)
    same_length = {"max_new_tokens": 128, "min_new_tokens": 128}

    def solve(samples: int):
        return lambda n: seconds(
            lambda: handler({"inputs": f"{samples} + {n}?", "samples": samples, **same_length})
        )

    print(f"Eight samples take {paired(solve(8), solve(1), 5):.2f} times as long as one")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--recorded", type=Path, help="JSONL: answer, responses, extracted, correct"
    )
    parser.add_argument("--solutions", type=Path, help="what `calibrate --samples 8` made of MAWPS")
    args = parser.parse_args()
    if args.recorded:
        recorded(args.recorded)
    if args.solutions:
        replayed(args.solutions)
    wave_cost()
