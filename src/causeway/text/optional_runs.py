"""The longest run of optional parts in a grammar, such as the three of `a?b*(c|)`.

llguidance's time and memory grow with the square of such a run, and its own limits do not stop
that: 10,000 `.?` take 2 GB. Bad syntax is passed over here, as llguidance explains it better.
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

# A closing mark is never required, so that an unclosed one causes no backtracking.
_REGEX_TOKEN = re.compile(
    r"""\\[pPxuU]\{[^}]*\}? | \\(?:[pP].|x..|u.{4}|U.{8}|.)  # an escape
    | \(\?P?<[^>]*>? | \(\?[\w-]*:?                          # a group with a name or flags
    | \[\^?\]? | (?:[?*+]|\{[\d\s,]*\}?)\?? | .""",
    re.VERBOSE | re.DOTALL,
)
_STRING = r'"(?:\\.|[^"\\])*"?'
_LARK_TOKEN = re.compile(
    rf"""^[ \t]*[?!]?(?P<defined>[\w-]+)(?:\.-?\d+)?[ \t]*(?:\[.*?\][ \t]*)?:
    | (?://|\#).* | {_STRING}i? | /(?:\\.|[^/\\])*/?[a-z]* | <[^<>\s]*>
    | %(?:json|regex)\s* | \{{[\d ,]+\}} | ~\ *\d+(?:\ *\.\.\ *\d+)? | [\w-]+ | \S""",
    re.VERBOSE | re.MULTILINE,
)
_QUANTIFIER = re.compile(r"[?*+{]|~ *\d")
_FROM_ZERO = re.compile(r"[?*]|[{~][\s0]*[,.}]")


@dataclass(frozen=True)
class _Runs:
    """Of one part of a grammar: the runs that it starts and ends with, and its longest."""

    is_optional: bool
    first: int = 0
    last: int = 0
    longest: int = 0

    def then(self, other: "_Runs") -> "_Runs":
        return _Runs(
            self.is_optional and other.is_optional,
            self.first + other.first * self.is_optional,
            other.last + self.last * other.is_optional,
            max(self.longest, other.longest, self.last + other.first),
        )

    def or_else(self, other: "_Runs") -> "_Runs":
        is_optional = self.is_optional or other.is_optional
        return _Runs(
            is_optional,
            max(self.first, other.first, is_optional),
            max(self.last, other.last, is_optional),
            max(self.longest, other.longest, is_optional),
        )


_EMPTY = _Runs(True)
_REQUIRED = _Runs(False)
_OPTIONAL = _REQUIRED.or_else(_EMPTY)


class _Group:
    def __init__(self) -> None:
        self.branches: _Runs | None = None  # those before the last `|`
        self.before = _EMPTY
        self.newest = _EMPTY  # which a quantifier may follow
        self.negates_next = False

    def append(self, part: _Runs) -> None:
        self.before = self.before.then(self.newest)
        self.newest = part.or_else(_EMPTY) if self.negates_next else part
        self.negates_next = False

    def end_branch(self) -> _Runs:
        branch = self.before.then(self.newest)
        self.branches = self.branches.or_else(branch) if self.branches else branch
        self.before = self.newest = _EMPTY
        return self.branches


def _measure(tokens: Iterable[str], atom: Callable[[str], _Runs]) -> _Runs:
    """Measure the runs in a regex or a Lark rule, which write groups and quantifiers alike.

    Lark adds `[optional]`, `a & b` and `~a`. The last two count as `a | b` and `a?`, to be safe.
    """
    groups = [_Group()]
    for token in tokens:
        if token[0] in "([":
            groups.append(_Group())
        elif token in (")", "]") and len(groups) > 1:
            inner = groups.pop().end_branch()
            groups[-1].append(inner.or_else(_EMPTY) if token == "]" else inner)
        elif token in ("|", "&"):
            groups[-1].end_branch()
        elif token == "~":
            groups[-1].negates_next = True
        elif _FROM_ZERO.match(token):
            groups[-1].newest = groups[-1].newest.or_else(_EMPTY)
        elif not _QUANTIFIER.match(token):
            groups[-1].append(atom(token))
    return groups[0].end_branch()


def _regex_tokens(pattern: str) -> Iterator[str]:
    """Tokenise a regex. A character class, or one of Lark's operators, becomes one dot."""
    depth = 0
    for token in _REGEX_TOKEN.findall(pattern):
        if token[0] == "[":
            depth += 1
        elif depth:
            depth -= token == "]"
            if not depth:
                yield "."
        else:
            yield "." if token in "]&~" else token


def _of_regex(pattern: str, flags: str = "") -> _Runs:
    if "x" in flags or re.search(r"\(\?[a-zA-Z]*x", pattern):
        pattern = re.sub(r"(\\.)|\s|#.*", r"\1", pattern)
    return _measure(_regex_tokens(pattern), lambda token: _EMPTY if token in "^$" else _REQUIRED)


def _read_lark(lark: str) -> tuple[dict[str, list[str]], list[str]]:
    """Return the tokens of each rule and terminal, and the strings of the JSON schemas."""
    definitions: dict[str, list[str]] = {}
    strings: list[str] = []
    body: list[str] = []
    end = 0
    while found := _LARK_TOKEN.search(lark, end):
        token = found[0]
        end = found.end()
        if token.startswith(("%json", "%regex")):
            try:
                end = json.JSONDecoder().raw_decode(lark, end)[1]
            except (ValueError, RecursionError):
                break
            strings += map(json.loads, re.findall(_STRING, lark[found.end() : end]))
        if found["defined"]:
            body = definitions.setdefault(found["defined"], [])
        elif not token.startswith(("//", "#")):
            body.append(token)
    return definitions, strings


def _in_order_of_use(definitions: dict[str, list[str]]) -> list[str]:
    """Order the names so that each follows those that it uses. Recursive rules come last."""
    sorter = TopologicalSorter(definitions)
    with contextlib.suppress(CycleError):
        sorter.prepare()
    order: list[str] = []
    while ready := sorter.get_ready():
        order += ready
        sorter.done(*ready)
    return [name for name in dict.fromkeys([*order, *reversed(definitions)]) if name in definitions]


def longest_optional_run(lark: str) -> int:
    definitions, strings = _read_lark(lark)
    known: dict[str, _Runs] = {}

    def atom(token: str) -> _Runs:
        if token[0] == "/":
            pattern, _, flags = token[1:].rpartition("/")
            return _of_regex(pattern, flags)
        if token.startswith("%regex"):  # any substring of a text, the empty one too
            return _OPTIONAL
        return _EMPTY if token == '""' else known.get(token, _REQUIRED)

    longest = 0
    for name in _in_order_of_use(definitions):
        runs = _measure(definitions[name], atom)
        longest = max(longest, runs.longest)
        # A terminal is copied into what uses it, but a rule counts as one part.
        known[name] = runs if name.isupper() else _OPTIONAL if runs.is_optional else _REQUIRED
    patterns = (string for string in strings if re.search(r"[?*{|]", string))
    return max([longest, *(_of_regex(pattern).longest for pattern in patterns)])
