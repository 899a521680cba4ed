"""Splitting a reply into reasoning, content and tool calls, as it streams.

It reads a character at a time, so the result cannot depend on where the pieces were cut.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from causeway.text.reasoning import THINK_END, THINK_START
from causeway.text.stops import Cutter, partial_match
from causeway.text.tools import SYNTAXES
from causeway.text.tools.syntax import Output, Parser, Syntax, ToolCall


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class Splitter:
    """`parts` only ever grows. What looks like a call but names none of `tools` stays content."""

    def __init__(self, syntax: Syntax, tools: Collection[str], thinking: bool) -> None:
        """`syntax` is the template's. A fine-tune may have learnt another, so all are read."""
        self.parts = Parts()
        self._syntax = syntax
        self._output = Output(tools, self.parts.calls, self._say)
        self._by_opener = {one.opener: one for one in (*SYNTAXES, syntax) if tools}
        self._state: Callable[[str], None] = self._thinking if thinking else self._starting
        self._may_think = not thinking
        self._reasoning = Cutter([THINK_END], "both")
        self._content = Cutter((), "both" if tools else "none")
        self._parser: Parser | None = None
        self._held = ""

    def add(self, text: str) -> None:
        for char in text:
            if self._parser is None:
                self._state(char)
            elif (rest := self._parser.add(char)) is not None:
                self._parser = None
                self._switch(self._speaking, rest)

    def finish(self) -> None:
        if self._parser:
            self._parser.finish()
        self._say(self._held)
        self._parser = None
        self._held = ""
        self.parts.reasoning += self._reasoning.flush()
        self.parts.content += self._content.flush()

    def _say(self, text: str) -> None:
        self.parts.content += self._content.add(text)

    def _switch(self, state: Callable[[str], None], replay: str = "") -> None:
        self._state = state
        self._held = ""
        self.add(replay)

    def _starting(self, char: str) -> None:
        self._held += char
        begun = self._held.lstrip()
        has_tools = bool(self._by_opener)
        if self._may_think and begun == THINK_START:
            self._switch(self._thinking)
        elif (
            not begun
            or (self._may_think and THINK_START.startswith(begun))
            or (has_tools and begun == "[")
        ):
            return
        elif has_tools and re.match(r"\{|\[[\s{]", begun):
            self._parser = self._syntax.parser(self._output, opened="")
            self._switch(self._speaking, begun)
        else:
            self._switch(self._speaking, self._held if self._may_think else begun)

    def _thinking(self, char: str) -> None:
        self.parts.reasoning += self._reasoning.add(char)
        if self._reasoning.stop:
            self._may_think = False
            self._switch(self._starting)

    def _speaking(self, char: str) -> None:
        self._held += char
        # With a character added to each opener, a whole one counts as a partial match too.
        ready = partial_match(self._held, [f"{opener}?" for opener in self._by_opener])
        self._say(self._held[:ready])
        self._held = self._held[ready:]
        if syntax := self._by_opener.get(self._held):
            self._parser = syntax.parser(self._output, opened=self._held)
            self._held = ""
