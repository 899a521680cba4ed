"""What OpenAI's chat and completion calls share: reading a body, and framing its reply."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import causeway
from causeway.base.errors import CausewayError, PromptTooLongError
from causeway.base.validation import Value, option, validate
from causeway.protocols.base import DONE, Answer, Json, Stream, whole
from causeway.protocols.openai.bodies import adapter_named, as_parameters, without_inert
from causeway.protocols.refusals import status_of
from causeway.protocols.shapes import Shape
from causeway.service.exchange import Exchange
from causeway.service.generation import Generation
from causeway.service.inputs import Prompts
from causeway.service.parameters import Parameters, parse_parameters
from causeway.service.request import Request
from causeway.service.results import Completion, Delta, Token
from causeway.service.view import ModelView
from causeway.text.prompts import Encoded

_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


def error_format(error: CausewayError) -> tuple[int, Json]:
    status = status_of(error, invalid=400, failed=500)
    field = getattr(error, "field", None)
    code = (
        "context_length_exceeded" if isinstance(error, PromptTooLongError) else _CODES.get(status)
    )
    problem = {
        "message": str(error),
        "type": "server_error" if status >= 500 else "invalid_request_error",
        "param": field and field.encode(errors="replace").decode()[:80],
        "code": "model_not_found" if (status, field) == (404, "model") else code,
    }
    return status, {"error": problem}


class _Problem(Shape):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(Shape):
    error: _Problem


class _Usage(Shape):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Envelope(Shape):
    id: str
    object: str
    created: int
    model: str
    usage: _Usage | None = None


class Choice(Shape):
    index: int
    finish_reason: str | None
    logprobs: Any = None


class Fields(Value):
    model: str | None = option(None, "The model, or an adapter.")
    stream: bool = False
    return_token_ids: bool = option(False, "Add the ids of the prompt's and the reply's tokens.")
    stream_options: dict[str, bool | None] = option(
        {}, "include_usage adds a last chunk.", "an object of switches"
    )


class Call(ABC):
    """One body, and the making of its reply."""

    _kind: ClassVar[type[Fields]]
    _prompt_key: ClassVar[str]
    _objects: ClassVar[tuple[str, str, str]]  # the id's prefix; a reply's and a chunk's type
    _new_tokens: ClassVar[int]

    def __init__(self, body: Mapping[str, Any], model: ModelView) -> None:
        rest = without_inert(body)
        own = {name: rest.pop(name, None) for name in self._kind.model_fields}
        self.fields: Any = validate(self._kind, own, "parameter")
        self.streams: bool = self.fields.stream
        prompts = self._prompts(rest.pop(self._prompt_key, None))

        chosen = {"adapter_id": adapter_named(self.fields.model, model)}
        parameters = parse_parameters(as_parameters(rest), self._reports() | chosen)
        self.name = parameters.adapter_id or model.public_name
        top_k = model.defaults.parameters.given().get("top_k", 0)
        defaults = Parameters(do_sample=True, top_k=top_k, max_new_tokens=self._new_tokens)
        self.request = Request(prompts, parameters, defaults)

        self._vocabulary = model.prompter.vocabulary
        identity = f"{self._objects[0]}-{secrets.token_hex(12)}"
        self._head = {
            "id": identity,
            "created": int(time.time()),
            "model": self.name,
            "system_fingerprint": f"causeway-{causeway.__version__}",
        }
        self._begun: set[int] = set()
        self._ended: dict[int, Completion] = {}

    def answer(self) -> Answer:
        if self.streams:
            return Stream(self.request, self._chunks, error_format, closing=DONE)
        return whole(self.exchange())

    def exchange(self) -> Exchange[Json]:
        completions = yield self.request
        self._ended = {index: one.raise_error() for index, one in enumerate(completions)}
        choices = [
            {"index": index, "finish_reason": one.finish_reason, **self._whole(index, one)}
            for index, one in self._ended.items()
        ]
        reply = {**self._head, "object": self._objects[1], "choices": choices}
        for choice, one in zip(choices, completions, strict=True):
            self._add_ids(reply, choice, one.prompt, one.tokens)
        return reply | {"usage": self._usage()}

    def _add_ids(
        self, reply: Json, choice: Json, prompt: Encoded | None, tokens: Sequence[Token]
    ) -> None:
        """As in vLLM, a chat has its prompt's ids in the reply, and a completion in each choice."""
        if self.fields.return_token_ids:
            choice["token_ids"] = [token.id for token in tokens]
            if prompt:
                owner = reply if self._prompt_key == "messages" else choice
                owner["prompt_token_ids"] = prompt.tokens[prompt.private :]

    def _chunks(self, delta: Delta, generation: Generation) -> Iterator[Json]:
        head = {**self._head, "object": self._objects[2]}
        ending = delta.completion
        first = delta.index not in self._begun
        self._begun.add(delta.index)
        if ending:
            self._ended[delta.index] = ending.raise_error()
        by_token = self.request.parameters.wants_details or self.fields.return_token_ids
        if first or ending or delta.text or by_token:
            choice = {"index": delta.index, "finish_reason": ending and ending.finish_reason}
            choice |= self._piece(delta, first, generation)
            chunk = {**head, "choices": [choice]}
            prompt = generation.replies[delta.index].prompt if first else None
            self._add_ids(chunk, choice, prompt, [delta.token] if delta.token else [])
            yield chunk
        everyone_ended = len(self._ended) == len(generation.sequences)
        if everyone_ended and self.fields.stream_options.get("include_usage"):
            yield {**head, "choices": [], "usage": self._usage()}

    def _usage(self) -> Json:
        prompts = [one for index, one in self._ended.items() if index % self.request.samples == 0]
        read = sum(one.prompt_length for one in prompts)
        made = sum(len(one.tokens) for one in self._ended.values())
        return {
            "prompt_tokens": read,
            "completion_tokens": made,
            "total_tokens": read + made,
            "prompt_tokens_details": {"cached_tokens": sum(one.cached_length for one in prompts)},
        }

    @abstractmethod
    def _prompts(self, value: object) -> Prompts: ...

    @abstractmethod
    def _reports(self) -> Json:
        """The parameters that its own fields stand for."""

    @abstractmethod
    def _whole(self, index: int, completion: Completion) -> Json: ...

    @abstractmethod
    def _piece(self, delta: Delta, first: bool, generation: Generation) -> Json: ...
