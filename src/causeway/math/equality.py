"""Whether two answers are the same: as numbers, as text, and then by Math-Verify if it is there."""

import functools
import importlib.util
import json
import os
import re
import selectors
import subprocess
import sys
import threading
from fractions import Fraction
from pathlib import Path

_TIME_LIMIT = 3.0  # seconds for one comparison
_START_LIMIT = 120.0
_LONGEST = 500  # characters. A longer answer is compared only as text.

_FORMATTING = re.compile(r"\\left|\\right|\\[,;! ]|\\?\$|\*\*|\\[()\[\]]|\^\s*\{?\\circ\}?|°|\\?%")
_WORDS = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_WORKING = re.compile(r"^(?:(?:[\d\s.,+\-*/()×÷]|\\times|\\div|\\cdot)+=)+")  # as in "6 + 3 = 9"
_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+|\d*)\.?\d*"
_NUMBER = re.compile(
    rf"(?P<sign>[+-]?)\s*(?:(?P<plain>{_DECIMAL})"
    r"|(?:(?P<whole>\d+) )?(?P<above>\d+) ?/ ?(?P<below>\d+))"
    r"(?: (?!pi\b|thousand|[a-z]+illion|hundred|or\b|and\b)[a-z]{3,}(?: [a-z]+){0,3})?"  # a unit
)


def normalise(answer: str) -> str:
    text = _WORDS.sub(r" \1 ", _FORMATTING.sub("", answer)).replace("{,}", ",")
    text = _WORKING.sub("", text)
    return " ".join(re.sub(r"\\[dt]frac", r"\\frac", text).split()).removesuffix(".")


def as_number(text: str) -> Fraction | None:
    fraction = re.sub(r"\s*\\frac\{(\d+)\}\{(\d+)\}", r" \1/\2", text).strip()
    found = _NUMBER.fullmatch(fraction) if len(text) <= _LONGEST else None
    try:
        if found is None:
            return None
        if found["plain"] is not None:
            value = Fraction(found["plain"].replace(",", ""))
        else:
            value = int(found["whole"] or 0) + Fraction(int(found["above"]), int(found["below"]))
    except (ValueError, ZeroDivisionError):
        return None
    return -value if found["sign"] == "-" else value


class _Verifier:
    """Math-Verify, in a process that can be killed. Its own time limit needs the main thread."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def equal(self, a: str, b: str) -> bool | None:
        with self._lock:
            if self._process is None:
                command = [sys.executable, str(Path(__file__).with_name("verifier.py"))]
                pipe = subprocess.PIPE
                self._process = subprocess.Popen(
                    command, bufsize=0, stdin=pipe, stdout=pipe, start_new_session=True
                )
                if self._ask(["1", "1"], _START_LIMIT) is None:
                    return None
            return self._ask([a, b], _TIME_LIMIT)

    def _ask(self, pair: list[str], seconds: float) -> bool | None:
        process = self._process
        line = b""
        assert process is not None and process.stdin and process.stdout  # noqa: PT018
        try:
            process.stdin.write(json.dumps(pair).encode() + b"\n")
            with selectors.DefaultSelector() as selector:
                selector.register(process.stdout, selectors.EVENT_READ)
                if selector.select(seconds):
                    line = process.stdout.readline()
        except BrokenPipeError:
            pass
        finally:
            if not line:
                self._process = None
                process.kill()
                process.communicate()
        return line.strip() == b"True" if line else None


_verifier = _Verifier()


@functools.lru_cache(maxsize=4096)
def equal(a: str, b: str) -> bool | None:
    """None if the comparison ran out of time."""
    first = normalise(a)
    second = normalise(b)
    numbers = as_number(first), as_number(second)
    if None not in numbers:
        return numbers[0] == numbers[1]
    if first.replace(" ", "") == second.replace(" ", ""):
        return True
    if all(re.fullmatch(r"[A-Za-z ]{3,}", text) for text in (first, second)):
        return first.casefold() == second.casefold()  # as products, anagrams would be equal
    if max(len(a), len(b)) > _LONGEST or not importlib.util.find_spec("math_verify"):
        return False
    return _verifier.equal(*(answer.replace("**", "") for answer in (a, b)))
