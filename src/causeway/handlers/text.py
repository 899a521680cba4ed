"""The four dialects of text generation, and their handlers."""

from collections.abc import Mapping
from typing import Any, ClassVar

from causeway.handlers import classifier
from causeway.handlers.base import Handler
from causeway.handlers.dialect import Dialect, GeneratingDialect
from causeway.service.exchange import Exchange
from causeway.service.parameters import CHAT_SAMPLING, NEW_TOKENS, Parameters


class StandardDialect(GeneratingDialect):
    prefers_messages = always_list = True

    def exchange(self, data: object) -> Exchange[Any]:
        given = data if isinstance(data, Mapping) else {}
        inner = given.get("parameters")
        layers = (inner if isinstance(inner, Mapping) else {}, given, self.preset.parameters)
        adapter = next(filter(None, (layer.get("adapter_id") for layer in layers)), None)
        if isinstance(adapter, str | None) and self._model.head(adapter):
            return classifier.reply_to(self._model, self.preset, data)
        return super().exchange(data)


class ChatDialect(GeneratingDialect):
    defaults = Parameters(max_new_tokens=NEW_TOKENS, **CHAT_SAMPLING)
    prefers_messages = lenient = always_list = True
    trim = "anything"
    strip = "both"
    columns = ("generated_text",)


class CompletionDialect(GeneratingDialect):
    defaults = Parameters(**ChatDialect.defaults.given(), top_k=50, repetition_penalty=1.05)
    lenient = always_list = True
    trim = "anything"
    strip = "left"

    def exchange(self, data: object) -> Exchange[Any]:
        if isinstance(data, Mapping) and data.get("inputs") is None:
            return [{"error": "Missing 'inputs' field in payload."}]  # clients match on these words
        return (yield from super().exchange(data))


class PlainDialect(GeneratingDialect):
    defaults = Parameters(max_new_tokens=512, **CHAT_SAMPLING)
    lenient = True
    columns = ("generated_text",)


class EndpointHandler(Handler):
    """Generates as the checkpoint's own generation_config.json says. A trained head classifies."""

    _dialect_type: ClassVar[type[Dialect]] = StandardDialect


class ChatHandler(Handler):
    """Answers a conversation, and drops its oldest turns when it outgrows the context."""

    _dialect_type = ChatDialect


class CompletionHandler(EndpointHandler):
    """Continues raw text."""

    _dialect_type = CompletionDialect


class PlainHandler(Handler):
    """Continues raw text, and replies with one object."""

    _dialect_type = PlainDialect
