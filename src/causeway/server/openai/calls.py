"""OpenAI's bodies to a request, and its completions to OpenAI's replies and chunks."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, ClassVar

from pydantic import Field

from causeway.errors import CausewayError, PromptTooLongError, RequestError, brief
from causeway.requests.generation import Generation
from causeway.requests.inputs import Prompts, parse_texts
from causeway.requests.parameters import MOST_ALTERNATIVES, Parameters, parse_parameters
from causeway.requests.request import Request
from causeway.requests.results import Completion, Delta, Token
from causeway.server.refusals import Refusal, status_of
from causeway.service import Service
from causeway.text.prompts import Chat
from causeway.validation import Integer, Value, validate

Json = dict[str, Any]

_BOOKKEEPING = ("user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier")
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "store": (False,),
    "suffix": ("",),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
}
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


def wording(error: CausewayError) -> tuple[int, Json]:
    status, field = status_of(error, invalid=400, failed=500), getattr(error, "field", None)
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


def _alternatives(description: str) -> Any:
    title = f"a whole number from 0 to {MOST_ALTERNATIVES}"
    return Field(default=None, ge=0, le=MOST_ALTERNATIVES, title=title, description=description)


class Fields(Value):
    model: str | None = Field(
        default=None, title="a string", description="The model, or an adapter."
    )
    stream: bool = Field(default=False, title="true or false")
    stream_options: dict[str, bool | None] = Field(
        default={}, title="an object of switches", description="include_usage adds a last chunk."
    )


class ChatFields(Fields):
    logprobs: bool = Field(default=False, title="true or false")
    top_logprobs: Integer | None = _alternatives("Report this many of the likeliest tokens.")


class CompletionFields(Fields):
    logprobs: Integer | None = _alternatives(
        "Report scores, and this many of the likeliest tokens."
    )
    echo: bool = Field(default=False, title="true or false", description="Include the prompt.")


class Call(ABC):
    """One body, and the making of its reply."""

    _kind: ClassVar[type[Fields]]
    _prompt_key: ClassVar[str]
    _objects: ClassVar[tuple[str, str, str]]  # the id's prefix; a reply's and a chunk's type
    _new_tokens: ClassVar[int]

    def __init__(self, body: Mapping[str, Any], service: Service) -> None:
        rest = {
            key: value
            for key, value in body.items()
            if value is not None and key not in _BOOKKEEPING and value not in _NEUTRAL.get(key, ())
        }
        if unsupported := rest.keys() & _NEUTRAL.keys():
            key = min(unsupported)
            raise RequestError(f"{key} is not supported, got {brief(rest[key])}: leave it out", key)
        own = {name: rest.pop(name, None) for name in self._kind.model_fields}
        self.fields: Any = validate(self._kind, own, "parameter")
        self.streams: bool = self.fields.stream
        prompts = self._prompts(rest.pop(self._prompt_key, None))

        model_name = service.public_name
        adapters, model = service.checkpoint.adapter_numbers, self.fields.model
        # Clients send any name to a server with one model. With several, a slip would go unseen.
        if adapters and model not in (None, "", "tgi", model_name, *adapters):
            known = ", ".join([model_name, *adapters])
            raise Refusal(404, f"there is no model {brief(model)}: use one of {known}", "model")
        chosen = {"adapter_id": model} if model in adapters else {}
        parameters = parse_parameters(rest, self._reports() | chosen)
        top_k = service.defaults.parameters.top_k or 0
        defaults = Parameters(do_sample=True, top_k=top_k, max_new_tokens=self._new_tokens)
        self.request = Request(prompts, parameters, defaults)

        self._vocabulary = service.vocabulary
        identity = f"{self._objects[0]}-{secrets.token_hex(12)}"
        self._head = {
            "id": identity,
            "created": int(time.time()),
            "model": parameters.adapter_id or model_name,
        }
        self._begun: set[int] = set()
        self._ended: dict[int, Completion] = {}

    def reply(self, completions: Sequence[Completion]) -> Json:
        self._ended = {index: one.raise_error() for index, one in enumerate(completions)}
        choices = [
            {"index": index, **self._whole(one), "finish_reason": one.finish_reason}
            for index, one in self._ended.items()
        ]
        return {
            **self._head,
            "object": self._objects[1],
            "choices": choices,
            "usage": self._usage(),
        }

    def chunks(self, delta: Delta, generation: Generation) -> Iterator[Json]:
        head, ending = {**self._head, "object": self._objects[2]}, delta.completion
        first = delta.index not in self._begun
        self._begun.add(delta.index)
        if ending:
            self._ended[delta.index] = ending.raise_error()
        if first or ending or delta.text or self.request.parameters.wants_details:
            choice = {"index": delta.index, **self._piece(delta, first, generation)}
            yield {**head, "choices": [choice | {"finish_reason": ending and ending.finish_reason}]}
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
    def _whole(self, completion: Completion) -> Json: ...

    @abstractmethod
    def _piece(self, delta: Delta, first: bool, generation: Generation) -> Json: ...


class ChatCall(Call):
    _kind, _prompt_key, _new_tokens = ChatFields, "messages", 2**31  # up to the context's edge
    _objects = ("chatcmpl", "chat.completion", "chat.completion.chunk")

    def _prompts(self, value: object) -> Prompts:
        messages = Chat.parse(value).messages  # templates know no "developer", the newer "system"
        return (
            Chat(
                tuple({**m, "role": "system"} if m["role"] == "developer" else m for m in messages)
            ),
        )

    def _reports(self) -> Json:
        if self.fields.top_logprobs and not self.fields.logprobs:
            raise RequestError("top_logprobs needs logprobs: set that to true", "top_logprobs")
        return {"top_n_tokens": self.fields.top_logprobs or 0} if self.fields.logprobs else {}

    def _whole(self, completion: Completion) -> Json:
        message = {"role": "assistant", "content": completion.text, "refusal": None}
        return {"message": message, "logprobs": self._logprobs(completion.tokens)}

    def _piece(self, delta: Delta, first: bool, generation: Generation) -> Json:
        message = {"role": "assistant", "content": delta.text} if first else {"content": delta.text}
        return {"delta": message, "logprobs": self._logprobs([delta.token] if delta.token else [])}

    def _logprobs(self, tokens: Sequence[Token]) -> Json | None:
        def entry(token: Token) -> Json:
            data = list(self._vocabulary.bytes_of(token.id))
            return {"token": token.text, "logprob": token.logprob, "bytes": data}

        if not self.fields.logprobs:
            return None
        shown = (token for token in tokens if not token.special)
        content = [entry(t) | {"top_logprobs": list(map(entry, t.alternatives))} for t in shown]
        return {"content": content, "refusal": None}


class CompletionCall(Call):
    _kind, _prompt_key, _new_tokens = CompletionFields, "prompt", 16
    _objects = ("cmpl", "text_completion", "text_completion")

    def __init__(self, body: Mapping[str, Any], service: Service) -> None:
        super().__init__(body, service)
        self._offsets: dict[int, int] = {}  # how much of each streamed choice's tokens has gone

    def _prompts(self, value: object) -> Prompts:
        return parse_texts(value, "prompt")[0]

    def _reports(self) -> Json:
        echo, count = self.fields.echo or None, self.fields.logprobs
        scored = None if count is None else echo
        return {"return_full_text": echo, "top_n_tokens": count, "decoder_input_details": scored}

    def _whole(self, completion: Completion) -> Json:
        tokens = [*completion.prompt_tokens, *completion.tokens]
        return {"text": completion.text, "logprobs": self._logprobs(tokens, 0)}

    def _piece(self, delta: Delta, first: bool, generation: Generation) -> Json:
        tokens, offset = [delta.token] if delta.token else [], self._offsets.get(delta.index, 0)
        if first and self.fields.echo:
            reply = generation.replies[delta.index]
            delta = replace(delta, text=reply.prompt.text + delta.text)
            tokens = [*reply.prompt_tokens, *tokens]
        self._offsets[delta.index] = offset + sum(map(self._length, tokens))
        return {"text": delta.text, "logprobs": self._logprobs(tokens, offset)}

    def _length(self, token: Token) -> int:
        """The characters that begin in a token."""
        data = b"" if token.special else self._vocabulary.bytes_of(token.id)
        return sum(byte & 0xC0 != 0x80 for byte in data)

    def _logprobs(self, tokens: Sequence[Token], offset: int) -> Json | None:
        def likeliest(token: Token) -> Json | None:
            # Parts of characters all look alike, so the likeliest of them is written last.
            ranked = sorted((*token.alternatives, token), key=lambda t: t.logprob or 0)
            return None if token.logprob is None else {t.text: t.logprob for t in ranked}

        if self.fields.logprobs is None:
            return None
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": list(map(likeliest, tokens)),
            "text_offset": list(accumulate(map(self._length, tokens), initial=offset))[:-1],
        }
