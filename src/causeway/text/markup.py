"""Splitting a reply into reasoning, content and tool calls, as it streams.

It reads a character at a time, so the result cannot depend on where the pieces were cut.
"""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from causeway.text.stops import Cutter, partial_match

THINK, THOUGHT = "<think>", "</think>"
_OPENERS = ("<tool_call>", "[TOOL_CALLS]", "<|python_tag|>")  # Hermes and Qwen, Mistral, Llama 3
_CLOSER = "</tool_call>"
MARKERS = (THINK, THOUGHT, *_OPENERS, _CLOSER, "[ARGS]")  # which some tokenizers hold as special

# Everything of a call up to the brace that opens its arguments.
_HEAD = re.compile(
    r'\s*(?:\[?\s*\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*|([\w.-]+)\[ARGS\])\{'
)
_LEAD_IN = re.compile(r"\s*(\[\s*|[\w.-]*(\[[ARGS]*\]?)?)")


def opens_thinking(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK)


@dataclass
class ToolCall:
    name: str
    arguments: str = ""


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class _Depth:
    """How many JSON objects are open."""

    def __init__(self) -> None:
        self.open, self._quoted, self._escaped = 0, False, False

    def add(self, char: str) -> None:
        if self._quoted:
            self._quoted, self._escaped = (
                self._escaped or char != '"',
                not self._escaped and char == "\\",
            )
        else:
            self._quoted = char == '"'
            self.open += (char == "{") - (char == "}")


class Splitter:
    """`parts` only ever grows. What looks like a call but names none of `tools` stays content."""

    def __init__(self, tools: Collection[str], thinking: bool) -> None:
        self.parts, self._tools = Parts(), tools
        self._state: Callable[[str], None] = self._thinking if thinking else self._starting
        self._may_think = not thinking
        self._reasoning, self._content = (
            Cutter([THOUGHT], "both"),
            Cutter((), "both" if tools else "none"),
        )
        self._held = self._opener = ""
        self._depth, self._outside = _Depth(), 0  # how many objects enclose the arguments

    def add(self, text: str) -> None:
        for char in text:
            self._state(char)

    def finish(self) -> None:
        if self._state != self._between:
            self._say(self._opener + self._held)
        self._held = self._opener = ""
        self.parts.reasoning += self._reasoning.flush()
        self.parts.content += self._content.flush()

    def _say(self, text: str) -> None:
        self.parts.content += self._content.add(text)

    def _switch(self, state: Callable[[str], None], replay: str = "", opener: str = "") -> None:
        self._state, self._held, self._opener, self._depth = state, "", opener, _Depth()
        self.add(replay)

    def _starting(self, char: str) -> None:
        self._held += char
        begun = self._held.lstrip()
        if self._may_think and begun == THINK:
            self._switch(self._thinking)
        elif (
            not begun
            or (self._may_think and THINK.startswith(begun))
            or (self._tools and begun == "[")
        ):
            return
        elif self._tools and re.match(r"\{|\[[\s{]", begun):
            self._switch(self._heading, begun)
        else:
            self._switch(self._speaking, self._held if self._may_think else begun)

    def _thinking(self, char: str) -> None:
        self.parts.reasoning += self._reasoning.add(char)
        if self._reasoning.stop:
            self._may_think = False
            self._switch(self._starting)

    def _speaking(self, char: str) -> None:
        self._held += char
        ready = partial_match(
            self._held, [f"{opener}?" for opener in _OPENERS] if self._tools else ()
        )
        self._say(self._held[:ready])
        self._held = self._held[ready:]
        if self._held in _OPENERS:
            self._switch(self._heading, opener=self._held)

    def _heading(self, char: str) -> None:
        self._held += char
        self._depth.add(char)
        head = _HEAD.fullmatch(self._held) if char == "{" else None
        if head and (head[1] or head[2]) in self._tools:
            self.parts.calls.append(ToolCall(head[1] or head[2], "{"))
            self._state, self._outside = self._arguments, self._depth.open - 1
            self._held = self._opener = ""
        elif self._depth.open <= 0 and not _LEAD_IN.fullmatch(self._held):
            if call := self._whole_call():
                self.parts.calls.append(call)
                return self._switch(self._between)
            self._say(self._opener + self._held)
            self._switch(self._speaking)

    def _whole_call(self) -> ToolCall | None:
        """One whose keys come in another order, or that has no arguments."""
        try:
            call = json.loads(self._held.lstrip().removeprefix("["))
            arguments = call.get(
                "arguments", call.get("parameters", {} if len(call) == 1 else None)
            )
            if call["name"] in self._tools and arguments is not None:
                return ToolCall(
                    call["name"], arguments if isinstance(arguments, str) else json.dumps(arguments)
                )
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            pass
        return None

    def _arguments(self, char: str) -> None:
        self.parts.calls[-1].arguments += char
        self._depth.add(char)
        if self._depth.open == self._outside:
            self._state = self._closing if self._outside else self._between

    def _closing(self, char: str) -> None:
        self._depth.add(char)
        if self._depth.open == 0:
            self._state = self._between

    def _between(self, char: str) -> None:
        self._held = (self._held + char).lstrip(" \t\r\n,;]")
        if self._held == "{":
            self._switch(self._heading, "{")
        elif self._held == _CLOSER:
            self._held = ""
        elif not _CLOSER.startswith(self._held):
            self._switch(self._speaking, self._held)
