"""`POST /score`."""

from causeway.handlers.score import ScoreDialect
from causeway.protocols import endpoints
from causeway.protocols.base import Answer, Context, Incoming, Protocol, Route, whole
from causeway.protocols.shapes import Prompts, Shape
from causeway.tasks.scoring import Scoring


class _Body(Scoring):
    inputs: Prompts
    context: Prompts | None = None


class _Token(Shape):
    id: int
    text: str
    start: int
    end: int
    logprob: float | None
    rank: int | None


class _Reply(Shape):
    logprob: float
    perplexity: float | None
    bits_per_byte: float | None
    tokens: list[_Token]


def score(context: Context, incoming: Incoming) -> Answer:
    """The log-probability of each token of a text, or of each text in a list."""
    return whole(ScoreDialect(context.model).exchange(incoming.body))


_ROUTES = [Route("/score", score, _Body, _Reply | list[_Reply], example={"inputs": "Hello there"})]
PROTOCOL = Protocol("Scoring", _ROUTES, endpoints.error_format, endpoints.Error)
