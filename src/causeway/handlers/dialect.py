"""A dialect turns a payload into requests, and their completions into a reply."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from causeway.base.errors import LoadError, RequestError
from causeway.base.validation import Value
from causeway.handlers.details import details
from causeway.handlers.payload import Payload
from causeway.handlers.preset import Preset
from causeway.service.exchange import Exchange
from causeway.service.parameters import Parameters
from causeway.service.request import Request
from causeway.service.results import Completion
from causeway.service.view import ModelView
from causeway.text.prompts import Trim
from causeway.text.stops import Strip


class Dialect(ABC):
    """The interface that the server, batch jobs and Ray use. It never runs the model itself."""

    columns: tuple[str, ...]  # the parts of a reply, as a batch job names them
    optional_columns: ClassVar[Mapping[str, str]] = {}  # by the parameter that adds each
    extras: ClassVar[type[Value]] = Value  # the parameters that only this dialect has

    def __init__(self, model: ModelView, preset: Preset | None = None) -> None:
        self._model = model
        self.preset = preset or Preset()
        if self.preset.system and not model.prompter.template.exists:
            raise LoadError(
                "system needs a chat template, and this checkpoint has none: "
                "give one with the chat_template option, or leave system out"
            )

    @abstractmethod
    def exchange(self, data: object) -> Exchange[Any]: ...

    def stream_request(self, data: object) -> Request:
        """The request whose tokens stand for this payload's reply."""
        raise RequestError("this handler generates nothing to stream: leave out stream", "stream")


@dataclass(frozen=True)
class Call:
    """A parsed payload: the request, and the shape of reply that the caller expects."""

    request: Request
    several: bool  # whether the reply is a list
    extras: Any


class PayloadDialect(Dialect):
    """One that reads the shared payload grammar."""

    defaults: ClassVar[Parameters] = Parameters()
    prefers_messages: ClassVar[bool] = False  # over `inputs`, when a payload has both
    lenient: ClassVar[bool] = False  # about unknown parameters
    trim: ClassVar[Trim] = "nothing"
    strip: ClassVar[Strip] = "none"
    always_list: ClassVar[bool] = False

    def exchange(self, data: object) -> Exchange[Any]:
        call = self.parse(data)
        replies = [self._reply_to(call, completion) for completion in (yield call.request)]
        return replies if call.several or self.always_list else replies[0]

    def parse(self, data: object) -> Call:
        payload = Payload.parse(data, self.extras, self.lenient)
        if self.preset.parameters:
            payload = payload.over(self.preset.parameters)
        prompts, several = payload.prompts(self.prefers_messages)
        prompts = tuple(map(self.preset.instruct, prompts))
        request = Request(prompts, payload.parameters, self.defaults, self.trim, self.strip)
        return Call(request, several or request.samples > 1, payload.extras)

    @abstractmethod
    def _reply_to(self, call: Call, completion: Completion) -> Any: ...


class GeneratingDialect(PayloadDialect):
    """One whose replies are JSON objects."""

    columns: tuple[str, ...] = ("generated_text", "finish_reason")

    def stream_request(self, data: object) -> Request:
        return self.parse(data).request

    def _reply_to(self, call: Call, completion: Completion) -> dict[str, Any]:
        reply = self._fields(completion)
        if completion.finish_reason in ("error", "cancelled"):
            reply |= {"finish_reason": "error", "error": completion.error or "cancelled"}
        if completion.trimmed_tokens:
            reply["trimmed_tokens"] = completion.trimmed_tokens
        if call.request.parameters.wants_details:
            reply["details"] = details(completion)
        return reply

    def _fields(self, completion: Completion) -> dict[str, Any]:
        fields = {"generated_text": completion.text, "finish_reason": completion.finish_reason}
        return {name: fields[name] for name in self.columns}
