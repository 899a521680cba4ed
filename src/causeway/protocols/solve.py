"""`POST /solve`: the math handler, whichever handler answers `POST /`."""

from causeway.math.solving import Method
from causeway.protocols import endpoints
from causeway.protocols.base import Answer, Context, Incoming, Protocol, Route, whole
from causeway.protocols.shapes import Shape, WrittenParameters


class _Body(WrittenParameters, Method):
    inputs: str | list[str]


class _Reply(Shape):
    answer: str
    final_answer: str | None
    confidence: float | None


def solve(context: Context, incoming: Incoming) -> Answer:
    """A solution, its votes and its confidence."""
    return whole(context.math.exchange(incoming.body))


_EXAMPLE = {"inputs": "What is 6 plus 3?", "parameters": {"max_new_tokens": 32}}
_ROUTES = [Route("/solve", solve, _Body, _Reply | list[_Reply], example=_EXAMPLE)]
PROTOCOL = Protocol("Math", _ROUTES, endpoints.wording, endpoints.Error)
