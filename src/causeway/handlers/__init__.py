"""The six classes that stand in for a hand-written handler.py."""

from causeway.base.errors import LoadError, unknown
from causeway.handlers.base import Handler
from causeway.handlers.likelihood import LikelihoodHandler
from causeway.handlers.math import MathHandler
from causeway.handlers.text import ChatHandler, CompletionHandler, EndpointHandler, PlainHandler

HANDLERS: dict[str, type[Handler]] = {
    "standard": EndpointHandler,
    "chat": ChatHandler,
    "completion": CompletionHandler,
    "plain": PlainHandler,
    "math": MathHandler,
    "likelihood": LikelihoodHandler,
}


def handler_named(name: str) -> type[Handler]:
    if name not in HANDLERS:
        raise LoadError(f"{unknown('handler', name, HANDLERS)} There are {', '.join(HANDLERS)}")
    return HANDLERS[name]
