"""The final answer and the stated confidence in a worked solution."""

import re
from dataclasses import dataclass

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)  # an escaped brace is text
_CLOSING_WORDS = re.compile(
    r"answer(?: is\b\s*:?|\**\s*:)[\s*]*([^\n]+?)\s*(?:\.(?!\d)|\n|$)", re.I
)
_CLOSING_REACH = 300  # characters from the end; an earlier "the answer is" closes nothing

_NUMBER = r"(?<![\d.])(?P<value>\d*\.\d+|\d+)\s*"
_PERCENT = r"(?:\\?%|per ?cent)"
# "confidence", but not "with confidence" or a confidence interval, and then few words to its value.
_NOUN = r"(?<!with )(?<!with high )confidence(?! interval)[^\d.]{0,70}?"
_STATEMENTS = [
    re.compile(pattern, re.I)
    for pattern in (
        rf"{_NOUN}{_NUMBER}(?P<percent>{_PERCENT})",
        rf"{_NOUN}(?::|=|\bis|\bof)[\s*$\\(\[]*{_NUMBER}(?:(?:/|out of)\s*(?P<scale>10+))?",
        rf"{_NUMBER}(?P<percent>{_PERCENT})[\s*$\\)]*(?:confiden(?!ce interval)|sure|certain)",
    )
]


@dataclass(frozen=True)
class Reading:
    answer: str | None = None
    span: tuple[int, int] = (0, 0)  # of the answer in the solution
    confidence: float | None = None  # from 0 to 1


def closing_braces(text: str) -> dict[int, int]:
    """For the start of each pair of braces' content, its end."""
    opened = []
    ends = {}
    for brace in _BRACE.finditer(text):
        if brace[0] == "{":
            opened.append(brace.end())
        elif brace[0] == "}" and opened:
            ends[opened.pop()] = brace.start()
    return ends


def _statements(text: str) -> list[tuple[int, float]]:
    """Where each stated confidence's number stands, and its value."""
    found: dict[int, float] = {}
    for pattern in _STATEMENTS:
        for match in pattern.finditer(text):
            value = float(match["value"])
            parts = match.groupdict()
            scale = 100 if parts.get("percent") or value > 1 else 1
            found.setdefault(match.start("value"), value / float(parts.get("scale") or scale))
    return sorted((at, value) for at, value in found.items() if value <= 1)


def read_solution(solution: str) -> Reading:
    ends = closing_braces(solution)
    boxes = [
        (box.start(), box.end(), end)
        for box in _BOX.finditer(solution)
        if (end := ends.get(box.end())) and solution[box.end() : end].strip()
    ]
    # The same text with its markup blanked out, so that a number reads alike in a box or not.
    bare = re.sub(r"\\(?:boxed|fbox|text\w*)|[{}]", lambda m: " " * len(m[0]), solution)
    stated = _statements(bare)
    answers = list[tuple[int, int, int]]()
    for opening, start, end in boxes:
        if any(start <= at < end for at, _ in stated):
            continue
        # A percentage in a second box, with no words between the two, is a confidence too.
        percent = re.fullmatch(rf"\s*{_NUMBER}{_PERCENT}\s*", bare[start:end])
        if percent and answers and float(percent["value"]) <= 100:
            _, first, last = answers[-1]
            if not re.search(r"[\w=]", solution[last:opening]) and "%" not in solution[first:last]:
                stated.append((start, float(percent["value"]) / 100))
                continue
        answers.append((opening, start, end))

    confidence = max(stated)[1] if stated else None
    if answers:
        _, start, end = answers[-1]
        return Reading(solution[start:end].strip(), (start, end), confidence)
    for words in reversed(
        list(_CLOSING_WORDS.finditer(solution, max(0, len(solution) - _CLOSING_REACH)))
    ):
        start, end = words.span(1)
        answer = re.sub(r"^(\\[(\[]|[\s*$])+|(\\[)\]]|[\s*$:])+$", "", words[1])
        if (
            answer
            and not _BOX.search(answer)
            and not any(start <= at < start + 16 for at, _ in stated)
        ):
            return Reading(answer, (start, end), confidence)
    return Reading(confidence=confidence)
