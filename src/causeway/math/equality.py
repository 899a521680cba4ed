"""Whether two answers are the same: as numbers, as text, and then by Math-Verify if it is there."""

import importlib.util
import re
from fractions import Fraction

from causeway.math.units import conflict, units_of
from causeway.math.verifying import Verifier

_verifier = Verifier()
_LONGEST = 500  # characters. A longer answer is compared only as text.

_FORMATTING = re.compile(r"\\left|\\right|\\[,;! ]|\\?\$|\*\*|\\[()\[\]]|\^\s*\{?\\circ\}?|°|\\?%")
_WORDS = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
# An upright e or i is a constant, which Math-Verify would drop as a unit.
_UPRIGHT = re.compile(
    r"\\(?:mathrm|text|operatorname|mathit|rm)\s*\{\s*([ei])\s*\}|\{\\rm ([ei])\}"
)
_BARE_NAME = re.compile(r"(?<![\\A-Za-z])(pi|sqrt|sin|cos|tan|exp|ln|log|infty)(?![A-Za-z])")
_ROOT = re.compile(r"\\sqrt\s*(?:\(((?:[^()]|\([^()]*\))*)\)|(\d+))")
_SYMBOLS = str.maketrans({"π": r"\pi ", "√": r"\sqrt", "−": "-", "∞": r"\infty "})
# Words that change a number's value, and so are no unit.
_VALUED = re.compile(
    r"\b(?:pi|thousand|[a-z]+illion|hundred|dozen|or|and|squared|cubed|factorial|times|plus|minus|over"
    r"|hal(?:f|ves)|thirds?|quarters?|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand)ths?"
    r"|[ap]\.?m)s?\b",
    re.I,
)
_WORKING = re.compile(r"^(?:(?:[\d\s.,+\-*/()×÷]|\\times|\\div|\\cdot)+=)+")  # as in "6 + 3 = 9"
_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+|\d{1,3}(?: \d{3})+|\d*)\.?\d*(?:[eE][+-]?\d{1,3})?"
_DOTS = re.compile(r"\\[lc]?dots[bcm]?\b|\.{3}|…")
_PERCENT = re.compile(r"%|\bper ?cent\b")
_NUMBER = re.compile(
    rf"(?P<sign>[+-]?)\s*(?:(?P<plain>{_DECIMAL})"
    r"|(?:(?P<whole>\d+) )?(?P<above>\d+) ?/ ?(?P<below>\d+))"
    r"(?P<unit> [a-z]{3,}(?: [a-z]+){0,3})?"
)


def _as_latex(answer: str) -> str:
    """What a model writes in place of LaTeX, such as pi/3 and sqrt(5)."""
    text = _UPRIGHT.sub(lambda found: f" {found[1] or found[2]}", answer.translate(_SYMBOLS))
    text = re.sub(r"(?<=\d) +(?=[ei]\b)", "", text)  # or Math-Verify would read a unit
    text = _BARE_NAME.sub(r"\\\1", text.replace("**", "^" if re.search(r"\w\*\*\w", text) else ""))
    return _ROOT.sub(lambda found: f"\\sqrt{{{found[1] or found[2] or ''}}}", text)


def normalise(answer: str) -> str:
    text = _WORDS.sub(r" \1 ", _FORMATTING.sub("", _as_latex(answer))).replace("{,}", ",")
    text = _DOTS.sub("…", _WORKING.sub("", text))
    return " ".join(re.sub(r"\\[dt]frac", r"\\frac", text).split()).removesuffix(".")


def as_number(text: str) -> Fraction | None:
    fraction = re.sub(r"\s*\\frac\{(\d+)\}\{(\d+)\}", r" \1/\2", text).strip()
    found = _NUMBER.fullmatch(fraction) if len(text) <= _LONGEST else None
    try:
        if found is None or _VALUED.search(found["unit"] or ""):
            return None
        if found["plain"] is not None:
            value = Fraction(found["plain"].replace(",", "").replace(" ", ""))
        else:
            value = int(found["whole"] or 0) + Fraction(int(found["above"]), int(found["below"]))
    except (ValueError, ZeroDivisionError):
        return None
    return -value if found["sign"] == "-" else value


def _valued_words(text: str) -> list[str]:
    found = _VALUED.findall(re.sub(r"\\[A-Za-z]+", " ", text))
    return [word.lower().replace(".", "") for word in found if word.lower() not in ("or", "and")]


def equal(a: str, b: str) -> bool | None:
    """Return None if there is no verdict: Math-Verify is missing, failed or ran out of time."""
    first = normalise(a)
    second = normalise(b)
    if conflict(units_of(a, first), units_of(b, second)):
        return False
    x, y = as_number(first), as_number(second)
    if x is not None and y is not None:  # 25% is 0.25, and is also written as a bare 25
        scale_x, scale_y = (100 if _PERCENT.search(text) else 1 for text in (a, b))
        return x == y or x / scale_x == y / scale_y
    if _squeezed(first) == _squeezed(second):
        return True
    if all(re.fullmatch(r"[A-Za-z ]{3,}", text) for text in (first, second)):
        return first.casefold() == second.casefold()  # as products, anagrams would be equal
    if _valued_words(first) != _valued_words(second):  # Math-Verify would drop them
        return False
    if "…" in first + second:  # Math-Verify would compare only the last terms
        return _equal_terms(first.split(","), second.split(","))
    if max(len(a), len(b)) > _LONGEST:
        return False
    if not importlib.util.find_spec("math_verify"):
        return None
    return _verifier.equal(_as_latex(a), _as_latex(b))


def _equal_terms(first: list[str], second: list[str]) -> bool:
    if not 1 < len(first) == len(second):
        return False
    return all(equal(a, b) for a, b in zip(first, second, strict=True))


def _squeezed(text: str) -> str:
    """Without its spaces, except those between digits: 1 1/2 is not 11/2."""
    return re.sub(r"(?<!\d) | (?!\d)", "", text)
