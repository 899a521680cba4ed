"""SageMaker's one route, which takes any of three bodies."""

from typing import Any

from causeway.protocols import openai, tgi
from causeway.protocols.base import Answer, Context, Forward, Incoming, Protocol, Route
from causeway.protocols.openai import calls, chat, completions
from causeway.protocols.shapes import TEXT


def invoke(context: Context, incoming: Incoming) -> Answer:
    """A body with `messages` or `prompt` is OpenAI's. Any other is TGI's, with a list reply."""
    if "messages" in incoming.body:
        return Forward(openai.chat_completions, calls.error_format)
    if "prompt" in incoming.body:
        return Forward(openai.text_completions, calls.error_format)
    return tgi.respond(incoming.body, in_list=True)


_ROUTES = [Route("/invocations", invoke, tgi.Body | chat.Body | completions.Body, Any, Any, TEXT)]
PROTOCOL = Protocol("SageMaker", _ROUTES, tgi.error_format, tgi.Error | calls.Error)
