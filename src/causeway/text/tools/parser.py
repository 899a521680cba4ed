"""Splitting a reply into reasoning, content and tool calls, as it streams."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from causeway.text import reasoning
from causeway.text.reasoning import Thinking
from causeway.text.stops import StopChecker
from causeway.text.tools import channels, samples
from causeway.text.tools.arguments import Calls, ToolCall
from causeway.text.tools.reader import Pattern, Reader, Reading
from causeway.text.tools.syntax import Syntax, learn, with_json_arguments


@dataclass(frozen=True)
class ReplyFormat:
    """How a template's model writes its thoughts and its calls."""

    thinking: Thinking | None = None
    sample: str | None = None  # the calls of `samples.py`
    is_strict: bool = False  # calls come only in the one syntax that `strict.py` constrains

    @property
    def thoughts(self) -> list[Thinking]:
        return [*filter(None, [self.thinking]), reasoning.USUAL]

    @property
    def syntaxes(self) -> list[Syntax]:
        own = [self.sample] if self.sample and self.thinking != reasoning.CHANNELS else []
        if not self.is_strict:
            return list(filter(None, map(learn, [*own, *samples.USUAL])))
        known = filter(None, map(learn, [*own, samples.HERMES]))
        return [] if self.thinking == reasoning.CHANNELS else [with_json_arguments(next(known))]

    def marks(self, calls: bool) -> str:
        """Return a text with every special token that the parser needs to see in a reply."""
        marks = [mark for thinking in self.thoughts for mark in (thinking.start, thinking.end)]
        marks += [channels.MARKS] * (self.thinking == reasoning.CHANNELS)
        return "".join(marks + [syntax.sample for syntax in (self.syntaxes if calls else ())])


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """`parts` only ever grows. What looks like a call but names none of `tools` stays content."""

    def __init__(self, form: ReplyFormat, tools: Mapping[str, Any], prompt_end: str = "") -> None:
        """`tools` has each tool's schema. `prompt_end` shows whether reasoning is already open."""
        self.parts = Parts()
        self._form = form
        self._syntaxes = form.syntaxes if tools else []
        self._calls = Calls(tools, self.parts.calls)
        self._reasoning = StopChecker((), "both")
        self._content = StopChecker((), "both" if tools else "none")
        self._reader = Reader()
        self._reading = self._read(prompt_end)

    def add(self, text: str) -> None:
        self._reader.text += text
        next(self._reading, None)

    def finish(self, is_cut: bool = False) -> None:
        self._reader.ended, self._reader.is_cut = True, is_cut
        next(self._reading, None)
        self.parts.reasoning += self._reasoning.flush()
        self.parts.content += self._content.flush()

    def _think(self, text: str) -> None:
        self.parts.reasoning += self._reasoning.add(text)

    def _say(self, text: str) -> None:
        self.parts.content += self._content.add(text)

    def _read(self, prompt_end: str) -> Reading[None]:
        reader = self._reader
        if self._form.thinking == reasoning.CHANNELS:
            yield from channels.read_channels(reader, self._calls, self._think, self._answer)
        elif thinking := (yield from self._thought_begun(prompt_end)):
            yield from self._thought(thinking.end)
            yield from reader.take_text(thinking.end)
            yield from reader.skip()
        yield from self._answer([])

    def _thought(self, end: str) -> Reading[None]:
        """A call in a thought is only thought of, unless the reply ends with it."""
        reader = self._reader
        tagged = [syntax for syntax in self._syntaxes if syntax.opener]
        while (yield from reader.up_to([end, *(one.opener for one in tagged)], self._think)):
            start = reader.at
            if reader.text.startswith(end, start):
                return
            for syntax in tagged:
                held = Calls(self._calls.tools, [])
                if (yield from syntax.read(reader, held)):
                    yield from reader.take(Pattern(end))
                    if (yield from reader.is_finished()):
                        self._calls.made.extend(held.made)
                        return
                reader.at = start
            self._think(reader.text[start])
            reader.at += 1

    def _thought_begun(self, prompt_end: str) -> Reading[Thinking | None]:
        for thinking in self._form.thoughts:
            if thinking.is_open(prompt_end):
                return thinking
        yield from self._reader.skip()
        for thinking in self._form.thoughts:
            if (yield from self._reader.take_text(thinking.start)):
                return thinking
        self._reader.at = 0
        return None

    def _answer(self, ends: list[str]) -> Reading[None]:
        """Parse content and tool calls, up to one of `ends`."""
        reader = self._reader
        yield from self._try([syntax for syntax in self._syntaxes if not syntax.opener], 0)
        openers = [syntax.opener for syntax in self._syntaxes if syntax.opener]
        openers += (syntax.slipped[0] for syntax in self._syntaxes if syntax.slipped)
        while (yield from reader.up_to([*openers, *ends], self._say)):
            if reader.text.startswith(tuple(ends), reader.at):
                return
            char = reader.text[reader.at]
            yield from self._try([one for one in self._syntaxes if one.opener[:1] == char], 1)

    def _try(self, syntaxes: Sequence[Syntax], least: int) -> Reading[None]:
        """Try each syntax here. If none reads a call, at least `least` characters are content."""
        reader = self._reader
        start = reader.at
        furthest = start + least
        for syntax in syntaxes:
            reader.at = start
            if (yield from syntax.read(reader, self._calls)):
                return (yield from self._skip_closer())
            furthest = max(furthest, reader.at)
        reader.at = start
        for syntax in self._syntaxes if least else ():
            if (yield from syntax.read_slipped(reader, self._calls)):
                return (yield from self._skip_closer())
        self._say(reader.text[start:furthest])
        reader.at = furthest

    def _skip_closer(self) -> Reading[None]:
        """Move past a closing tag that follows a call, though nothing opened it."""
        for syntax in self._syntaxes:
            if syntax.slipped and (yield from self._reader.take(syntax.tail[-1])):
                return
