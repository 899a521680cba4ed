"""What the handlers share: a payload becomes a request, and its completions become a reply."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from causeway.base.errors import LoadError
from causeway.base.validation import Value
from causeway.handlers.details import details
from causeway.handlers.payload import Payload
from causeway.llm import LLM
from causeway.service.exchange import Exchange
from causeway.service.parameters import Parameters
from causeway.service.request import Request
from causeway.service.results import Completion
from causeway.text.stops import Strip


@dataclass(frozen=True)
class Call:
    """A payload, understood."""

    request: Request
    several: bool  # whether the caller expects a list of replies
    extras: Any


class Endpoint(ABC):
    """Built once from a folder, a Hub id or an `LLM`; then called with each payload."""

    _columns: ClassVar[tuple[str, ...]]  # the parts of a reply, as a batch job names them

    def __init__(self, path: str | os.PathLike[str] | LLM = "", **engine_options: Any) -> None:
        if isinstance(path, LLM) and engine_options:
            raise LoadError("this LLM is loaded already: give engine options to LLM(...) instead")
        self.llm = path if isinstance(path, LLM) else LLM(path, **engine_options)
        self._service = self.llm._service

    def __call__(self, data: Mapping[str, Any]) -> Any:
        return self._service.complete(self._exchange(data))

    @abstractmethod
    def _exchange(self, data: object) -> Exchange[Any]: ...


class Handler(Endpoint):
    """An endpoint that reads the shared payload grammar."""

    _defaults: ClassVar[Parameters] = Parameters()
    _extras: ClassVar[type[Value]] = Value
    _prefers_messages: ClassVar[bool] = False  # over `inputs`, when a payload has both
    _lenient: ClassVar[bool] = False  # about unknown parameters
    _trims: ClassVar[bool] = False  # prompts that overflow the context
    _strip: ClassVar[Strip] = "none"
    _always_list: ClassVar[bool] = False

    def _exchange(self, data: object) -> Exchange[Any]:
        call = self._parse(data)
        return self._reply(call, (yield call.request))

    def _parse(self, data: object) -> Call:
        payload = Payload.parse(data, self._extras, self._lenient)
        prompts, several = payload.prompts(self._prefers_messages)
        request = Request(prompts, payload.parameters, self._defaults, self._trims, self._strip)
        return Call(request, several or request.samples > 1, payload.extras)

    def _reply(self, call: Call, completions: list[Completion]) -> Any:
        replies = [self._reply_to(call, completion) for completion in completions]
        return replies if call.several or self._always_list else replies[0]

    @abstractmethod
    def _reply_to(self, call: Call, completion: Completion) -> Any: ...


class GeneratingHandler(Handler):
    """A handler whose replies are JSON objects."""

    _columns: ClassVar[tuple[str, ...]] = ("generated_text", "finish_reason")

    def _streamed(self, data: object) -> Request:
        """The request whose tokens stand for this payload's reply."""
        return self._parse(data).request

    def _reply_to(self, call: Call, completion: Completion) -> dict[str, Any]:
        reply, asked = self._fields(completion), call.request.parameters
        if completion.finish_reason in ("error", "cancelled"):
            reply |= {"finish_reason": "error", "error": completion.error or "cancelled"}
        if asked.wants_details:
            reply["details"] = details(completion)
        return reply

    @abstractmethod
    def _fields(self, completion: Completion) -> dict[str, Any]: ...
