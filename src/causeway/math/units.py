"""The unit that an answer ends with, so that 2 hours is not taken for 2 minutes."""

import re

# Each unit, and then its other spellings.
_SPELLINGS = """
second s sec; minute min; hour h hr; day; week wk; month mo; year yr; meter m metre;
centimeter cm centimetre; millimeter mm millimetre; kilometer km kilometre; inch in;
foot ft feet; yard yd; mile mi; gram g; kilogram kg; milligram mg; pound lb; ounce oz;
liter l litre; milliliter ml millilitre; gallon gal; dollar usd; cent; degree deg;
square sq; person people; child children
"""
_UNITS = {word: names[0] for names in map(str.split, _SPELLINGS.split(";")) for word in names}
_COMPOUNDS = {"mph": "mile hour", "kph": "kilometer hour", "kmh": "kilometer hour"}
_FILLERS = {"per", "each", "total", "the", "left", "more", "old", "unit"}
_SIGNS = {"$": "dollar", "%": "percent", "°": "degree", "\\circ": "degree", "¢": "cent"}
_TRAILING = re.compile(r"(?<=[\d}])(\s*[A-Za-z](?:[A-Za-z\s/]|\^\s*\{?[23]\}?)*)$")
_POWERS = {"2": "square", "3": "cubic"}


def _singular(word: str) -> str:
    return word if word in _UNITS else re.sub(r"(?<=ch|sh|ss)es$|(?<=x)es$|(?<!s)s$", "", word)


def units_of(written: str, plain: str) -> set[str]:
    """`written` is an answer as it was given, and `plain` the same without its formatting."""
    is_math_mode = written.strip().endswith("$")
    found = {name for sign, name in _SIGNS.items() if sign in written}
    found -= {"dollar"} if is_math_mode and "\\$" not in written else set()
    trailing = _TRAILING.search(plain[-80:])
    is_spaced = bool(trailing and trailing[1][0].isspace())  # 2xyz is a product
    for word in re.findall(r"[a-z]+|[23]", trailing[1].lower() if trailing else ""):
        word = _singular(word)
        if word in _UNITS or (is_spaced and len(word) > 2 and word not in _FILLERS):
            found.update(_COMPOUNDS.get(word, _UNITS.get(word, word)).split())
        elif found and word in _POWERS:
            found.add(_POWERS[word])
    return found


def conflict(a: set[str], b: set[str]) -> bool:
    """A unit may be left out, or spelt in more words, but not be another one."""
    return not (a <= b or b <= a)
