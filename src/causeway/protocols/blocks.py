"""A chat's reply as a row of blocks, as Anthropic's protocol and OpenAI's Responses have it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from causeway.protocols.base import Json

Kind = Literal["reasoning_content", "content", "call"]
_TEXTS: tuple[Kind, ...] = ("reasoning_content", "content")


@dataclass
class Block:
    index: int
    kind: Kind
    text: str = ""  # of a call, its arguments
    name: str = ""
    call_id: str = ""


Change = tuple[Literal["start", "add", "stop"], Block, str]


class Blocks(list[Block]):
    """Only the last block is open."""

    def follow(self, additions: Json, ends: bool) -> Iterator[Change]:
        """`additions` are those of `ChatCall.additions`."""
        calls = additions.get("tool_calls", ())
        for call in (call for call in calls if "id" not in call):
            yield self._add(call["function"]["arguments"])
        for kind in _TEXTS:
            if text := additions.get(kind):
                if not self or self[-1].kind != kind:
                    yield from self._start(Block(len(self), kind))
                yield self._add(text)
        for call in (call for call in calls if "id" in call):
            function = call["function"]
            yield from self._start(Block(len(self), "call", "", function["name"], call["id"]))
            if function["arguments"]:
                yield self._add(function["arguments"])
        if ends and self:
            yield "stop", self[-1], ""

    def _start(self, block: Block) -> Iterator[Change]:
        if self:
            yield "stop", self[-1], ""
        self.append(block)
        yield "start", block, ""

    def _add(self, text: str) -> Change:
        self[-1].text += text
        return "add", self[-1], text
