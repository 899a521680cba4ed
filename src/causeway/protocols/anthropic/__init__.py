"""Anthropic's Messages protocol."""

import secrets
from collections.abc import Iterator
from typing import Any

import orjson

from causeway.base.errors import CausewayError, RequestError
from causeway.protocols.anthropic.body import Body, chat_body
from causeway.protocols.base import Answer, Context, Incoming, Json, Protocol, Route, Stream, Whole
from causeway.protocols.blocks import Block, Blocks
from causeway.protocols.openai.chat import ChatCall
from causeway.protocols.refusals import status_of
from causeway.protocols.shapes import CHAT, Shape
from causeway.service.exchange import Exchange
from causeway.service.generation import Generation
from causeway.service.results import Completion, Delta
from causeway.text.prompts import Chat

_ERRORS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_DELTAS = {
    "reasoning_content": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class _Problem(Shape):
    type: str
    message: str


class Error(Shape):
    error: _Problem


class _Reply(Shape):
    id: str
    model: str
    content: list[dict[str, Any]]
    stop_reason: str


class _Count(Shape):
    input_tokens: int


def error_format(error: CausewayError) -> tuple[int, Json]:
    status = status_of(error, invalid=400, failed=500)
    kind = _ERRORS.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return status, {"type": "error", "error": {"type": kind, "message": str(error)}}


def _content(block: Block) -> Json:
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning_content":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    try:
        arguments = orjson.loads(block.text)
    except ValueError:  # a call that has only begun, or that ran out of tokens
        arguments = {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


class _Message:
    def __init__(self, call: ChatCall, context: int) -> None:
        self._context = context
        self._call = call
        self._blocks = Blocks()
        self._has_begun = False
        identity = f"msg_{secrets.token_hex(12)}"
        self._head = {"id": identity, "type": "message", "role": "assistant", "model": call.name}

    def whole(self) -> Exchange[Whole]:
        (done,) = yield self._call.request
        additions = self._call.additions(0, done.raise_error().text, done, done.prompt_text)
        list(self._blocks.follow(additions, ends=True))
        content = list(map(_content, self._blocks))
        return Whole(
            {**self._head, "content": content, **self._ending(done), "usage": _usage(done)}
        )

    def events(self, delta: Delta, generation: Generation) -> Iterator[Json]:
        prompt = generation.replies[0].prompt
        if not self._has_begun:
            self._has_begun = True
            usage = {"input_tokens": len(prompt.tokens), "output_tokens": 0}
            unended: Json = {
                "content": [],
                "stop_reason": None,
                "stop_sequence": None,
                "usage": usage,
            }
            yield {"type": "message_start", "message": self._head | unended}
        done = delta.completion and delta.completion.raise_error()
        additions = self._call.additions(0, delta.text, done, prompt.text)
        for change, block, text in self._blocks.follow(additions, ends=bool(done)):
            kind, key = _DELTAS[block.kind]
            if change == "add":
                more = {"type": kind, key: text}
                yield {"type": "content_block_delta", "index": block.index, "delta": more}
            else:
                opened = {"content_block": _content(block)} if change == "start" else {}
                yield {"type": f"content_block_{change}", "index": block.index, **opened}
        if done:
            yield {"type": "message_delta", "delta": self._ending(done), "usage": _usage(done)}
            yield {"type": "message_stop"}

    def _ending(self, done: Completion) -> Json:
        reason = "stop_sequence" if done.stop else "end_turn"
        if done.finish_reason == "length":
            is_full = done.prompt_length + len(done.tokens) >= self._context
            has_more = len(done.tokens) != self._call.request.parameters.max_new_tokens
            reason = "model_context_window_exceeded" if is_full and has_more else "max_tokens"
        elif any(block.kind == "call" for block in self._blocks):
            reason = "tool_use"
        return {"stop_reason": reason, "stop_sequence": done.stop}


def _usage(done: Completion) -> Json:
    return {"input_tokens": done.prompt_length, "output_tokens": len(done.tokens)}


def messages(context: Context, incoming: Incoming) -> Answer:
    call = ChatCall(chat_body(incoming.body), context.model)
    if call.request.samples > 1:
        raise RequestError("a message is one reply: leave out n", "n")
    message = _Message(call, context.model.prompter.context)
    return (
        Stream(call.request, message.events, error_format, named=True)
        if call.streams
        else message.whole()
    )


def count_tokens(context: Context, incoming: Incoming) -> Whole:
    request = ChatCall(chat_body(incoming.body), context.model).request
    (chat,) = request.prompts
    assert isinstance(chat, Chat)
    prompter = context.model.prompter
    prompter.vocabulary.check_length(len(str(incoming.body)))
    _, tokens = prompter.tokenize(chat, request.parameters.chat_template_kwargs or {})
    return Whole({"input_tokens": len(tokens)})


_ROUTES = [
    Route("/v1/messages", messages, Body, _Reply, Any, CHAT),
    Route("/v1/messages/count_tokens", count_tokens, Body, _Count, example=CHAT),
]
PROTOCOL = Protocol("Anthropic", _ROUTES, error_format, Error)
