"""gpt-oss's replies: a row of messages, each with a header that names a channel or a tool."""

import re
from collections.abc import Callable

from causeway.text.tools.arguments import AsJson, Calls
from causeway.text.tools.reader import Pattern, Reader, Reading, Sink

MARKS = "<|start|><|channel|><|constrain|><|message|><|end|><|call|><|return|>"
_OPENINGS = (Pattern("<|channel|>"), Pattern("to="))
_OBJECT = Pattern("{")
_BODY = "<|message|>"
_ENDS = ["<|end|>", "<|call|>", "<|return|>"]
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


def read_channels(
    reader: Reader, calls: Calls, think: Sink, answer: Callable[[list[str]], Reading[None]]
) -> Reading[None]:
    """Parse a reply that opens with a channel header. `answer` reads a channel's content."""
    for opening in _OPENINGS:
        if (yield from reader.take(opening)):
            break
    else:
        return
    reader.at = 0
    while True:
        pieces: list[str] = []
        if not (yield from reader.up_to([_BODY], pieces.append)):
            return
        reader.at += len(_BODY)
        header = "".join(pieces)
        recipient = _RECIPIENT.search(header)
        if recipient and recipient[1] in calls.tools and (yield from reader.sees(_OBJECT)):
            yield from AsJson().read(reader, calls, recipient[1])
            yield from reader.up_to(_ENDS, len)
        elif "analysis" in header and not recipient:
            yield from reader.up_to(_ENDS, think)
        else:
            yield from answer(_ENDS)
