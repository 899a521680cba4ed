"""One way of writing tool calls, learnt from how it writes the sample calls."""

import functools
import re
from dataclasses import dataclass, replace
from typing import Protocol

from causeway.text.tools.arguments import AsJson, AsKeywords, Calls, InTags
from causeway.text.tools.json_calls import NAME_KEYS, AsObjects
from causeway.text.tools.reader import ANY, NAME, Pattern, Reader, Reading
from causeway.text.tools.samples import ARGUMENTS, CALL_IDS, NAMES, UNIT, shared_units

(_KEY, _STRING), (_OTHER_KEY, _NUMBER) = ((key, str(value)) for key, value in ARGUMENTS.items())
_JSON = rf'\{{\s*"{_KEY}":\s*"{_STRING}",\s*"{_OTHER_KEY}":\s*{_NUMBER}\s*\}}'
_NAMED = rf'"(?:{"|".join(NAME_KEYS)})":\s*"{NAME}"'
_OBJECTS = rf"(?:\[\s*)?(?:\{{[^{{}}]*{_NAMED}[^{{}}]*{_JSON}[^{{}}]*\}}[\s,;\]]*)+"
_KEYWORDS = rf"\({_KEY}=.{_STRING}.,\s*{_OTHER_KEY}={_NUMBER}\)"
_QUOTED = rf"\{{{_KEY}:(<[^<>]+>){_STRING}<[^<>]+>,{_OTHER_KEY}:{_NUMBER}\}}"
_TAGGED = rf"{_KEY}(.+?){_STRING}(.+?){_OTHER_KEY}(.+?){_NUMBER}(.*)"


class Arguments(Protocol):
    def read(self, reader: Reader, calls: Calls, name: str) -> Reading[None]:
        """Add a call to `calls`, if one starts here."""


@dataclass(frozen=True)
class Syntax:
    """Calls are written as: head, arguments, then between and arguments for each more, tail."""

    sample: str
    opener: str  # how the head starts; empty if calls can stand only at the start of a reply
    head: Pattern
    arguments: Arguments
    between: Pattern
    tail: list[Pattern]  # a model may stop after any of these
    frame: tuple[str, str]  # what stands before and after the arguments of a lone call
    slipped: tuple[str, Pattern] | None = None  # the opener and the head, less the first tag

    def read(self, reader: Reader, calls: Calls) -> Reading[bool]:
        """Whether calls stand here. If not, the reader is left past what only looked like one."""
        if not (yield from self._call(self.head, reader, calls)):
            return False
        end = reader.at
        while (yield from self._call(self.between, reader, calls)):
            end = reader.at
        reader.at = end
        for unit in self.tail:
            if not (yield from reader.take(unit)):
                break
        return True

    def read_slipped(self, reader: Reader, calls: Calls) -> Reading[bool]:
        """The same for a call with no opening tag. Only a closing one tells it from prose."""
        start = reader.at
        if not self.slipped or not reader.text.startswith(self.slipped[0], start):
            return False
        held = Calls(calls.tools, [])
        is_call = yield from self._call(self.slipped[1], reader, held)
        if is_call and (yield from reader.take(self.tail[0])):
            calls.made.extend(held.made)
            return True
        reader.at = start
        return False

    def _call(self, before: Pattern, reader: Reader, calls: Calls) -> Reading[bool]:
        count = len(calls.made)
        if found := (yield from reader.take(before)):
            name = found.groupdict().get("name")
            if name in calls.tools or isinstance(self.arguments, AsObjects):
                yield from self.arguments.read(reader, calls, name or "")
        return len(calls.made) > count


@functools.lru_cache(maxsize=64)
def learn(sample: str) -> Syntax | None:
    text = re.sub("|".join(NAMES), NAME, sample)
    text = re.sub(rf"{'|'.join(CALL_IDS)}|(?<![\w])\d(?![\w])", ANY, text)
    found = _arguments(text)
    if found is None:
        return None
    arguments, spelling = found
    head, *middle, tail = re.split(spelling, text)
    if NAME not in head and not isinstance(arguments, AsObjects):
        return None
    opener = re.match(rf"\s*([^\s{NAME}{ANY}]*)", head)[1]  # type: ignore[index]
    units = [Pattern(unit) for unit in UNIT.findall(tail) if unit.strip()]
    if isinstance(arguments, InTags):
        arguments = replace(arguments, tail=tuple(units))
    return Syntax(
        sample,
        opener if len(opener) > 1 else "",
        Pattern(head),
        arguments,
        Pattern(middle[0] if middle else tail + head),
        units,
        _frame(text) if isinstance(arguments, AsObjects) else (head, tail),
        _slipped(head, isinstance(arguments, AsObjects)) if tail.strip().startswith("<") else None,
    )


def _slipped(head: str, is_object: bool) -> tuple[str, Pattern] | None:
    found = re.match(rf"\s*<[^<>{NAME}]*>\s*(([^\s{NAME}{ANY}]*).*)", head, re.S)
    opener = found and (found[2] or '{"name"' * is_object)
    return (opener, Pattern(found[1])) if found and opener and len(opener) > 1 else None


def _frame(text: str) -> tuple[str, str]:
    """Return the frame of a call that is a JSON object, which has its name inside it."""
    first, *others = re.finditer(_JSON, text)
    return text[: first.start()], text[(others or [first])[-1].end() :]


def with_json_arguments(syntax: Syntax) -> Syntax:
    """Return the syntax with each call in a frame of its own, around arguments in JSON."""
    head, tail = syntax.frame
    units = [Pattern(unit) for unit in UNIT.findall(tail) if unit.strip()]
    return replace(
        syntax,
        head=Pattern(head),
        arguments=AsJson(),
        between=Pattern(tail + head),
        tail=units,
        slipped=None,
    )


def _arguments(text: str) -> tuple[Arguments, str] | None:
    """Return a reader for arguments in the sample's style, and a regex that matches them."""
    if re.search(_OBJECTS, text):
        return AsObjects(), _OBJECTS
    if re.search(_JSON, text):
        return AsJson(), _JSON
    if re.search(_KEYWORDS, text):
        return AsKeywords(), _KEYWORDS
    if found := re.search(_QUOTED, text):
        return AsJson(found[1]), re.escape(found[0])
    found = re.search(_TAGGED, text, re.S)
    return _in_tags(found) if found else None


def _in_tags(found: re.Match[str]) -> tuple[Arguments, str] | None:
    after_key, joint, after_other_key, rest = (
        re.sub(f"{_KEY}|{_OTHER_KEY}", NAME, part) for part in found.groups()
    )
    closing = shared_units(joint, rest).rstrip()
    before_key = joint[len(closing) :].strip()
    # A word that differs between the two arguments names the value's type.
    units = [re.findall(r"\w+|\S", part) for part in (after_key, after_other_key)]
    if not closing or len(units[0]) != len(units[1]):
        return None
    opening = "".join(a if a == b else ANY for a, b in zip(*units, strict=True))
    padding = after_key[len(after_key.rstrip()) :]
    whole = found.string[found.start() : found.start(4)] + closing.replace(NAME, _OTHER_KEY)
    spelling = rf"{re.escape(before_key)}\s*{re.escape(whole)}"
    if not re.search(spelling, found.string):
        return None
    return InTags(Pattern(before_key + NAME + opening), padding, closing), spelling
