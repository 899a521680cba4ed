"""`POST /solve`: the math handler, whichever handler answers `POST /`."""

from typing import Any

from causeway.base.validation import Value, option, validate
from causeway.math.solving import Method
from causeway.protocols import endpoints
from causeway.protocols.base import (
    Answer,
    Context,
    Incoming,
    Json,
    Progress,
    Protocol,
    Route,
    whole,
)
from causeway.protocols.shapes import Shape, WrittenParameters
from causeway.service.request import Request


class _Delivery(Value):
    progress: bool = option(False, "Send an event as each solution ends, and then the reply.")


class _Body(WrittenParameters, Method, _Delivery):
    inputs: str | list[str]


class _Reply(Shape):
    answer: str
    final_answer: str | None
    confidence: float | None


def solve(context: Context, incoming: Incoming) -> Answer:
    """A solution, its votes and its confidence."""
    asked = validate(_Delivery, {"progress": incoming.body.get("progress")}, "parameter")
    exchange = context.math.exchange(incoming.body)
    return (
        Progress(exchange, _progress, endpoints.error_format) if asked.progress else whole(exchange)
    )


def _progress(request: Request, ended: int) -> Json:
    """Only the requests that force an answer have token ids for prompts."""
    earlier = request.first_sample * len(request.prompts)
    return {
        "finished": earlier + ended,
        "started": earlier + len(request.prompts) * request.samples,
        "forcing": isinstance(request.prompts[0], tuple),
    }


_EXAMPLE = {"inputs": "What is 6 plus 3?", "parameters": {"max_new_tokens": 32}}
_ROUTES = [Route("/solve", solve, _Body, _Reply | list[_Reply], Any, _EXAMPLE)]
PROTOCOL = Protocol("Math", _ROUTES, endpoints.error_format, endpoints.Error)
