"""Writing a model's text where a person may be watching."""

import re
import sys

from causeway.base.errors import CausewayError
from causeway.service.generation import Generation
from causeway.service.results import Completion

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """Spell out control characters, which a terminal would take as commands."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def note(message: str) -> None:
    print(harmless(" ".join(message.splitlines())), file=sys.stderr)


def stream(generation: Generation) -> Completion:
    """Print one reply as it is made."""
    for delta in generation.deltas():
        print(harmless(delta.text) if sys.stdout.isatty() else delta.text, end="", flush=True)
        if delta.completion:
            print(flush=True)
            if trimmed := delta.completion.trimmed_tokens:
                note(f"{trimmed} tokens of the prompt were left out, to fit the context")
            return delta.completion.raise_error()
    raise CausewayError("the reply never ended")


def speed(completion: Completion) -> str:
    count = len(completion.tokens)
    first = completion.first_token_seconds
    line = f"{count} tokens; the first after {first * 1000:.0f} ms"
    if count > 1:
        line += f", then {(count - 1) / (completion.seconds - first):.1f} tokens/s"
    return line
