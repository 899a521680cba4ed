"""The grammar of strict tools under `tool_choice: "auto"`: free text, until a call begins.

The model opens a call and names its tool in its own syntax. The arguments are then JSON, whatever
that syntax is, since only JSON can be held to a schema.
"""

import json
import re
from collections.abc import Sequence

from causeway.text import reasoning
from causeway.text.grammars import lark_regex
from causeway.text.tools.parser import ReplyFormat
from causeway.text.tools.reader import ANY, NAME

_TEXT = r"(.|\n)*"
_CHANNEL_TRIGGER = rf"({_TEXT}(<\|channel\|>\w*|<\|start\|>assistant))?\s*to="


def text_with_calls(form: ReplyFormat, names: Sequence[str], several: bool) -> str:
    """Return Lark that refers to the arguments of each tool as @tool_0, @tool_1 and so on."""
    if form.thinking == reasoning.CHANNELS:  # a call ends the reply
        calls = (
            f'"functions." {json.dumps(name)} header @tool_{n}' for n, name in enumerate(names)
        )
        return (
            f"start: TEXT | trigger call\nTEXT: /{_TEXT}/\ntrigger[lazy]: /{_CHANNEL_TRIGGER}/\n"
            "header[lazy]: /[ <][^{]{0,64}<\\|message\\|>|<\\|message\\|>/\n"
            f"call: {' | '.join(calls)}"
        )
    (syntax,) = form.syntaxes
    head, tail = syntax.frame
    if syntax.opener:
        trigger = _TEXT + lark_regex(syntax.opener)
        head = head.partition(syntax.opener)[2]
    else:  # such a call can only open the answer
        opening = re.split(f"[{NAME}{ANY}]", head)[0]
        thoughts = "|".join(lark_regex(marks.end) for marks in form.thoughts)
        trigger = f"({_TEXT}({thoughts}))?" + "".join(
            rf"\s*{lark_regex(char)}" for char in "".join(opening.split())
        )
        head = head.removeprefix(opening)
    calls = (f"{_spelt(head, name)} @tool_{n} {_spelt(tail, name)}" for n, name in enumerate(names))
    start = "(trigger call)* TEXT" if several else "TEXT | trigger call"
    return f"start: {start}\nTEXT: /{_TEXT}/\ntrigger[lazy]: /{trigger}/\ncall: {' | '.join(calls)}"


def _spelt(example: str, name: str) -> str:
    """Return Lark for part of a frame, with the tool's name and any call id in their slots."""
    slots = {ANY: "/[A-Za-z0-9]{1,9}/", " ": "/\\s{1,2}/?"}
    pieces = re.findall(rf"{ANY}|\s+|[^\s{ANY}]+", example)
    return " ".join(
        slots.get(piece.strip() or " ") or json.dumps(piece.replace(NAME, name), ensure_ascii=False)
        for piece in pieces
    )
