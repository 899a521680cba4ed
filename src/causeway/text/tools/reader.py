"""Reading a text that is still being written.

A parser is a generator, which yields whenever it needs more text. It decides nothing before the
text does, so its result cannot depend on where a stream was cut.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from causeway.text.stops import partial_match

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

# Slots in the example of a `Pattern`. The last NAME is the group "name".
NAME = "\ue000"
ANY = "\ue001"
_WORD = r"[\w.:-]{1,128}"
_NAME = r"[^\s<>\"'(){}\[\]=,:/]{1,128}"


class Pattern:
    """Matches texts like an example, with any white space around its punctuation."""

    def __init__(self, example: str) -> None:
        text = "".join(example.split())
        atoms = [
            f"(?P<name>{_NAME})"
            if at == text.rfind(NAME)
            else {NAME: _NAME, ANY: _WORD}.get(char, re.escape(char))
            for at, char in enumerate(text)
        ]
        # A slot at the end is whole only once something else follows.
        end = r"(?=[\s<(\[{])" if text.endswith((NAME, ANY)) else ""
        self.whole = re.compile("".join(rf"\s*{atom}" for atom in atoms) + end)
        self.begun = re.compile("".join(rf"\s*(?:{atom}|\Z)" for atom in atoms))


class Reader:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False
        self.is_cut = False  # it ended at a limit, so what is unfinished must not look whole

    def peek(self) -> Reading[str]:
        """Return the next character, or nothing at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def skip(self, characters: str = "") -> Reading[None]:
        """Move past white space, and past any of these characters."""
        while (char := (yield from self.peek())) and (char in characters or char.isspace()):
            self.at += 1

    def take(self, pattern: Pattern) -> Reading[re.Match[str] | None]:
        """Move past a match of the pattern, if one starts here."""
        while not (found := pattern.whole.match(self.text, self.at)):
            if self.ended or not pattern.begun.fullmatch(self.text, self.at):
                return None
            yield
        self.at = found.end()
        return found

    def sees(self, pattern: Pattern) -> Reading[re.Match[str] | None]:
        """Like `take`, but stay here."""
        start = self.at
        found = yield from self.take(pattern)
        self.at = start
        return found

    def is_finished(self) -> Reading[bool]:
        """Whether only white space is left, and the reply ended by itself."""
        start = self.at
        yield from self.skip()
        is_over = not (yield from self.peek()) and not self.is_cut
        self.at = start
        return is_over

    def take_text(self, text: str) -> Reading[bool]:
        while not self.text.startswith(text, self.at):
            if self.ended or not text.startswith(self.text[self.at :]):
                return False
            yield
        self.at += len(text)
        return True

    def up_to(self, marks: Sequence[str], sink: Sink) -> Reading[bool]:
        """Give `sink` the text before the first of `marks`. Return False if the text ends first."""
        while True:
            rest = self.text[self.at :]
            safe = len(rest) if self.ended else partial_match(rest, marks)
            first = min((at for mark in marks if (at := rest.find(mark)) >= 0), default=len(rest))
            sink(rest[: min(first, safe)])
            self.at += min(first, safe)
            if first <= safe and first < len(rest):
                return True
            if self.ended:
                return False
            yield

    def enclosed(self, sink: Sink, quotes: str = '"', depth: int = 0) -> Reading[bool]:
        """Give `sink` the text up to the outermost closing bracket. Return False if none comes."""
        quote = ""
        is_escaped = False
        while (yield from self.peek()):
            start = self.at
            for char in self.text[start:]:
                self.at += 1
                if quote:
                    quote = "" if char == quote and not is_escaped else quote
                    is_escaped = char == "\\" and not is_escaped
                elif char in quotes:
                    quote = char
                elif not (depth := depth + (char in "{[(") - (char in "}])")):
                    sink(self.text[start : self.at])
                    return True
            sink(self.text[start:])
        return False
