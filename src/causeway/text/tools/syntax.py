"""What one model family's way of writing tool calls must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from causeway.text.grammars import Grammar


@dataclass
class ToolCall:
    name: str
    arguments: str = ""  # JSON, which grows as it streams


@dataclass(frozen=True)
class Output:
    """Where a parser puts what it finds."""

    tools: Collection[str]  # a call of any other name is content
    calls: list[ToolCall]
    say: Callable[[str], None]  # takes content


class Parser(Protocol):
    """Reads the calls that follow an opener, a character at a time."""

    def add(self, char: str) -> str | None:
        """None while it reads on. After the calls, the text that it read past them."""

    def finish(self) -> None:
        """Called if the reply ends while it is still reading."""


class Syntax(ABC):
    opener: str
    markers: tuple[str, ...]  # every tag that it has, the opener among them

    def recognises(self, template: str) -> bool:
        return self.opener in template

    @abstractmethod
    def parser(self, output: Output, opened: str) -> Parser:
        """`opened` is the opener, or nothing for a reply that starts with a call."""

    @abstractmethod
    def grammar(self, tools: Mapping[str, Any], several: bool) -> Grammar:
        """Forces a call of one of `tools`, which have their parameters' schemas by name."""
