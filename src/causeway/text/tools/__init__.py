"""Tool calls: offering tools to a model, and reading its calls. Each syntax has a file."""

from causeway.text.reasoning import THINK_END, THINK_START
from causeway.text.tools.hermes import Hermes
from causeway.text.tools.llama import Llama
from causeway.text.tools.mistral import Mistral
from causeway.text.tools.syntax import Syntax

SYNTAXES: list[Syntax] = [Hermes(), Mistral(), Llama()]

# Tokens that must stay in a reply's text to be parsed, though some tokenizers hold them as special.
MARKERS = (THINK_START, THINK_END, *(mark for syntax in SYNTAXES for mark in syntax.markers))


def syntax_of(template: str) -> Syntax:
    """A template that shows none is taught the first, in plain text."""
    return next((syntax for syntax in SYNTAXES if syntax.recognises(template)), SYNTAXES[0])
