"""The four dialects of text generation."""

from collections.abc import Mapping
from typing import Any

from causeway.handlers.base import GeneratingHandler
from causeway.service.exchange import Exchange
from causeway.service.parameters import Parameters
from causeway.service.results import Completion


class EndpointHandler(GeneratingHandler):
    """Generates as the checkpoint's own generation_config.json says."""

    _prefers_messages = _always_list = True

    def _fields(self, completion: Completion) -> dict[str, Any]:
        return {"generated_text": completion.text, "finish_reason": completion.finish_reason}


class ChatHandler(GeneratingHandler):
    """Answers a conversation, and drops its oldest turns when it outgrows the context."""

    _defaults = Parameters(max_new_tokens=256, do_sample=True, temperature=0.7, top_p=0.9)
    _prefers_messages = _lenient = _trims = _always_list = True
    _strip = "both"
    _columns = ("generated_text",)

    def _fields(self, completion: Completion) -> dict[str, Any]:
        return {"generated_text": completion.text}


class CompletionHandler(EndpointHandler):
    """Continues raw text."""

    _defaults = Parameters(**ChatHandler._defaults.given(), top_k=50, repetition_penalty=1.05)
    _prefers_messages = False
    _lenient = _trims = True
    _strip = "left"

    def _exchange(self, data: object) -> Exchange[Any]:
        if isinstance(data, Mapping) and data.get("inputs") is None:
            return [{"error": "Missing 'inputs' field in payload."}]  # clients match on these words
        return (yield from super()._exchange(data))


class PlainHandler(GeneratingHandler):
    """Continues raw text, and replies with one object."""

    _defaults = Parameters(max_new_tokens=512, do_sample=True, temperature=0.7, top_p=0.9)
    _lenient = True
    _columns = ("generated_text",)

    def _fields(self, completion: Completion) -> dict[str, Any]:
        return {"generated_text": completion.text}
