"""Cutting a stream of text at its first stop string, and stripping its ends."""

from collections.abc import Sequence
from typing import Literal

from causeway.text.reasoning import Thinking

Strip = Literal["none", "left", "both"]


def partial_match(text: str, marks: Sequence[str]) -> int:
    """Return where the longest end of `text` that could grow into one of `marks` begins."""
    earliest = len(text)
    for mark in marks:
        at = text.find(mark[0], max(0, len(text) - len(mark) + 1))
        while 0 <= at < earliest and not mark.startswith(text[at:]):
            at = text.find(mark[0], at + 1)
        if 0 <= at < earliest:
            earliest = at
    return earliest


class StopChecker:
    """Holds back only text that may yet become a stop string, or be stripped."""

    def __init__(
        self, stops: Sequence[str], strip: Strip = "none", keep_stop: bool = False
    ) -> None:
        self._keep_stop = keep_stop
        self.stops = stops
        self._strip_left = strip != "none"
        self._strip_right = strip == "both"
        self._held = ""
        self.stripped = ""  # the white space taken from the start
        self.stop: str | None = None  # the stop string, once one has matched

    def add(self, text: str) -> str:
        if self._strip_left:
            rest = text.lstrip()
            self.stripped += text[: len(text) - len(rest)]
            text = rest
            self._strip_left = not rest
        if not self.stops and not self._strip_right:
            return text
        text = self._held + text
        matches = [(text.find(stop), stop) for stop in self.stops if stop in text]
        if matches:
            end, self.stop = min(matches)
            self._held = text[:end] + (self.stop if self._keep_stop else "")
            return self.flush()
        ready = text[: partial_match(text, self.stops)]
        if self._strip_right:
            ready = ready.rstrip()
        self._held = text[len(ready) :]
        return ready

    def flush(self) -> str:
        """Return the text that was held back, now that nothing more will come."""
        held = self._held
        self._held = ""
        return held.rstrip() if self._strip_right else held


class AnswerStopChecker(StopChecker):
    """Lets a thought that opens the text pass, whatever stop strings it holds."""

    def __init__(
        self,
        stops: Sequence[str],
        strip: Strip,
        keep_stop: bool,
        thoughts: Sequence[Thinking],
        opened: Thinking | None,
    ) -> None:
        """`opened` is the thought that the prompt leaves open."""
        super().__init__(stops, strip, keep_stop)
        self._possible = [] if opened else list(thoughts)
        self._thought = opened
        self._seen = ""  # the opening while it is in doubt, and then the thought's last part

    def add(self, text: str) -> str:
        if self._possible:
            self._seen += text
            start = self._seen.lstrip()
            self._thought = next((t for t in self._possible if start.startswith(t.start)), None)
            if not self._thought and any(t.start.startswith(start) for t in self._possible):
                return ""
            text, self._seen, self._possible = self._seen, "", []
        if self._thought is None:
            return super().add(text)
        end = self._thought.end
        _, found, answer = (self._seen + text).partition(end)
        self._seen = "" if found else (self._seen + text)[-len(end) :]
        self._thought = None if found else self._thought
        return text[: len(text) - len(answer)] + (super().add(answer) if found else "")

    def flush(self) -> str:
        in_doubt, self._possible = self._seen * bool(self._possible), []
        return (super().add(in_doubt) if in_doubt else "") + super().flush()
