"""A dialect is driven with no model: the test stands in for the engine."""

from causeway.handlers.text import ChatDialect
from causeway.protocols import tgi
from causeway.service.exchange import advance
from causeway.service.results import Completion

SAID = Completion("Hello", "stop", [], prompt_length=3, seed=0, seconds=1.0)


def test_a_dialect_needs_no_model():
    exchange = ChatDialect(model=None).exchange({"inputs": "Hi", "top_p": 0.5})
    request = advance(exchange, None)
    assert (request.prompts, request.parameters.given()) == (("Hi",), {"top_p": 0.5})
    assert advance(exchange, [SAID]).reply == [{"generated_text": "Hello"}]


def test_a_protocol_needs_no_server():
    exchange = tgi.respond({"inputs": "Hi"})
    assert advance(exchange, None).keep_stop
    reply = advance(exchange, [SAID]).reply
    assert (reply.body, reply.headers["x-prompt-tokens"]) == ({"generated_text": "Hello"}, "3")
