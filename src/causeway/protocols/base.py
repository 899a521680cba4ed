"""A protocol is a list of routes, and a route is a function from a body to an answer."""

import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from causeway.handlers.dialect import Dialect
from causeway.handlers.math import MathDialect
from causeway.protocols.limits import Limits
from causeway.protocols.refusals import ErrorFormat
from causeway.service.exchange import Exchange
from causeway.service.generation import Generation
from causeway.service.request import Request
from causeway.service.results import Delta
from causeway.service.view import ModelView

Json = dict[str, Any]
DONE = b"data: [DONE]\n\n"


class AdapterStore(typing.Protocol):
    def load_adapter(self, name: str, path: Path) -> None: ...

    def unload_adapter(self, name: str) -> None: ...


@dataclass(frozen=True)
class Context:
    """What is the same for every call of a server."""

    model: ModelView
    dialect: Dialect  # that of `--handler`
    math: MathDialect
    limits: Limits
    started: int  # in seconds since 1970
    adapters: tuple[AdapterStore, Path] | None = None  # with the folder that they may come from


@dataclass(frozen=True)
class Incoming:
    body: Json
    query: Mapping[str, str] = field(default_factory=dict)
    path: Mapping[str, str] = field(default_factory=dict)  # the variables in the route's path
    agent: str = ""  # the User-Agent header


@dataclass(frozen=True)
class Whole:
    """A reply of one JSON value."""

    body: Any
    headers: Mapping[str, str] | None = None


@dataclass(frozen=True)
class Stream:
    """A reply of server-sent events, made from a request's tokens as they come."""

    request: Request
    events: Callable[[Delta, Generation], Iterable[Json]]
    error_format: ErrorFormat  # of an error after the stream has begun
    closing: bytes = b""  # follows a stream that ended well
    named: bool = False  # each event has an `event:` line, with its type


@dataclass(frozen=True)
class Parallel:
    """Exchanges that run at once, and what makes one reply of their results."""

    parts: Sequence[Exchange[Any]]
    join: Callable[[list[Any]], Whole]


@dataclass(frozen=True)
class Progress:
    """An exchange, with an event as each of its sequences ends, and then {"reply": ...}."""

    exchange: Exchange[Any]
    event: Callable[[Request, int], Json]  # from the request under way, and how many have ended
    error_format: ErrorFormat


@dataclass(frozen=True)
class Forward:
    """Hands the call to a route of another protocol, with that protocol's errors."""

    answer: "Answerer"
    error_format: ErrorFormat


Answer = Whole | Stream | Parallel | Progress | Forward | Exchange[Whole]
Answerer = Callable[[Context, Incoming], Answer]


def whole(exchange: Exchange[Any]) -> Exchange[Whole]:
    return Whole((yield from exchange))


@dataclass(frozen=True)
class Route:
    """`body`, `reply` and `event` are the types that /docs shows, under `answer`'s docstring."""

    path: str
    answer: Answerer
    body: Any = None  # with none, the method is GET
    reply: Any = Any
    event: Any = None
    example: Json | None = None  # a body that any model answers


@dataclass(frozen=True)
class Protocol:
    name: str
    routes: Sequence[Route]
    error_format: ErrorFormat
    error: Any  # the type of what `error_format` makes
    prefix: str | None = None  # every path under it has its error format, known or not
