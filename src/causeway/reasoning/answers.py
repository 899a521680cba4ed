"""The final answer and the stated confidence in a worked solution."""

import re

_BOX = re.compile(r"\\boxed\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)  # an escaped brace is text
_CONFIDENCE = re.compile(r"confiden\w*[^\d\n]{0,60}(\d+(?:\.\d+)?)\s*\\?%", re.IGNORECASE)


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return None


def final_answer(solution: str) -> str | None:
    """The content of the last box that is closed."""
    for box in reversed(list(_BOX.finditer(solution))):
        if (end := _closing_brace(solution, box.end())) is not None:
            return solution[box.end() : end].strip()
    return None


def stated_confidence(solution: str) -> float | None:
    """From 0 to 1."""
    stated = [float(percent) / 100 for percent in _CONFIDENCE.findall(solution)]
    return stated[-1] if stated and stated[-1] <= 1 else None
