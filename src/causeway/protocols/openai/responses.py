"""`/v1/responses`, which keeps no state."""

import itertools
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from causeway.base import jsonio
from causeway.base.errors import CausewayError, RequestError
from causeway.protocols.base import Answer, Context, Incoming, Json, Stream, Whole
from causeway.protocols.blocks import Block, Blocks
from causeway.protocols.openai import calls
from causeway.protocols.openai.chat import ChatCall
from causeway.protocols.openai.responses_body import Body, read_body
from causeway.protocols.openai.responses_tools import Toolbox
from causeway.protocols.shapes import Shape
from causeway.service.exchange import Exchange
from causeway.service.generation import Generation
from causeway.service.results import Completion, Delta, Token
from causeway.text.prompts import Trim

# Each kind of block's prefix for an id, and the name of its events.
_KINDS = {
    "reasoning_content": ("rs", "reasoning_text"),
    "content": ("msg", "output_text"),
    "call": ("fc", "function_call_arguments"),
}
_ECHOED = {
    *("instructions", "max_output_tokens", "temperature", "top_p", "truncation"),
    *("tool_choice", "parallel_tool_calls", "text"),
}


class Reply(Shape):
    id: str
    status: str
    model: str
    output: list[dict[str, Any]]


class _Response:
    def __init__(self, body: Body, tools: Toolbox, call: ChatCall) -> None:
        self._tools = tools.by_name
        self._call = call
        self._blocks = Blocks()
        self._logprobs: list[Json] = []
        self._numbers = itertools.count()
        self._has_begun = False
        self._id = secrets.token_hex(12)
        self._head = body.model_dump(include=_ECHOED) | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": call.name,
            "error": None,
            "tools": tools.offered,
        }
        try:
            jsonio.dumps(self._head)
        except TypeError as error:
            raise RequestError(f"the body cannot be echoed as JSON ({error}): mend it") from None

    def whole(self) -> Exchange[Whole]:
        (done,) = yield self._call.request
        list(self._follow(done.raise_error().text, done.tokens, done, done.prompt_text))
        return Whole(self._state(done))

    def events(self, delta: Delta, generation: Generation) -> Iterator[Json]:
        found: list[Json] = []
        if not self._has_begun:
            self._has_begun = True
            state = self._state(None)
            found += [{"type": kind, "response": state} for kind in ("created", "in_progress")]
        done = delta.completion and delta.completion.raise_error()
        tokens = [delta.token] if delta.token else []
        found += self._follow(delta.text, tokens, done, generation.replies[0].prompt.text)
        if done:
            state = self._state(done)
            found.append({"type": state["status"], "response": state})
        for event in found:
            yield event | {
                "type": f"response.{event['type']}",
                "sequence_number": next(self._numbers),
            }

    def error_format(self, error: CausewayError) -> tuple[int, Json]:
        """As an event, which also has the usual `error`, for the client to raise."""
        status, body = calls.error_format(error)
        return status, body["error"] | body | {
            "type": "error",
            "sequence_number": next(self._numbers),
        }

    def _follow(
        self, text: str, tokens: Sequence[Token], done: Completion | None, prompt: str
    ) -> Iterator[Json]:
        logprobs = (self._call.logprobs(tokens) or {}).get("content", [])
        self._logprobs += logprobs
        additions = self._call.additions(0, text, done, prompt)
        for change, block, more in self._blocks.follow(additions, ends=bool(done)):
            name = _KINDS[block.kind][1]
            place = {"output_index": block.index}
            inside = place | {"item_id": self._id_of(block)}
            if has_part := block.kind != "call":
                inside["content_index"] = 0
            is_text = block.kind == "content"
            if change == "start":
                yield {
                    "type": "output_item.added",
                    **place,
                    "item": self._item(block, "in_progress"),
                }
                if has_part:
                    yield {"type": "content_part.added", **inside, "part": self._part(block, [])}
            elif not has_part and self._tools[block.name].is_custom:
                if change == "stop":  # its text is inside JSON, and is known once that is whole
                    item = self._item(block, self._status(block, done))
                    yield {"type": "custom_tool_call_input.delta", **inside, "delta": item["input"]}
                    yield {"type": "custom_tool_call_input.done", **inside, "input": item["input"]}
                    yield {"type": "output_item.done", **place, "item": item}
            elif change == "add":
                yield {"type": f"{name}.delta", **inside, "delta": more} | (
                    {"logprobs": logprobs} if is_text else {}
                )
            else:
                whole = (
                    {"text": block.text}
                    if has_part
                    else {"arguments": block.text, "name": block.name}
                )
                yield {"type": f"{name}.done", **inside, **whole} | (
                    {"logprobs": self._logprobs} if is_text else {}
                )
                if has_part:
                    yield {
                        "type": "content_part.done",
                        **inside,
                        "part": self._part(block, self._logprobs),
                    }
                yield {
                    "type": "output_item.done",
                    **place,
                    "item": self._item(block, self._status(block, done)),
                }

    def _status(self, block: Block, done: Completion | None) -> str:
        is_cut = done and done.finish_reason == "length" and block is self._blocks[-1]
        return "incomplete" if is_cut else "completed"

    def _id_of(self, block: Block) -> str:
        return f"{_KINDS[block.kind][0]}_{self._id}{block.index}"

    def _part(self, block: Block, logprobs: list[Json]) -> Json:
        part: Json = {"type": _KINDS[block.kind][1], "text": block.text}
        return part | {"annotations": [], "logprobs": logprobs} if block.kind == "content" else part

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": self._id_of(block), "status": status}
        if block.kind == "call":
            return {**item, "call_id": block.call_id, **self._tools[block.name].call(block.text)}
        content = [self._part(block, self._logprobs)] if block.text else []
        if block.kind == "content":
            return {**item, "type": "message", "role": "assistant", "content": content}
        return {**item, "type": "reasoning", "summary": [], "content": content}

    def _state(self, done: Completion | None) -> Json:
        if done is None:
            return self._head | {"status": "in_progress", "output": []}
        is_cut = done.finish_reason == "length"
        thoughts = "".join(b.text for b in self._blocks if b.kind == "reasoning_content")
        return self._head | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block, self._status(block, done)) for block in self._blocks],
            "usage": {
                "input_tokens": done.prompt_length,
                "input_tokens_details": {
                    "cached_tokens": done.cached_length,
                    "cache_write_tokens": 0,
                    **({"trimmed_tokens": done.trimmed_tokens} if done.trimmed_tokens else {}),
                },
                "output_tokens": len(done.tokens),
                "output_tokens_details": {"reasoning_tokens": _tokens_to_end_of(thoughts, done)},
                "total_tokens": done.prompt_length + len(done.tokens),
            },
        }


def _tokens_to_end_of(thoughts: str, done: Completion) -> int:
    """How many of the reply's first tokens it takes to spell its reasoning."""
    end = done.text.find(thoughts) + len(thoughts) if thoughts else 0
    starts = itertools.accumulate((len(token.text) for token in done.tokens[:-1]), initial=0)
    return sum(start < end for start in starts)


def responses(context: Context, incoming: Incoming) -> Answer:
    """It keeps no state: send the whole conversation as `input`."""
    body, tools, chat = read_body(incoming.body)
    call = ChatCall(chat, context.model)
    trim: Trim = "anything" if body.truncation == "auto" else "nothing"
    call.request = replace(call.request, trim=trim).overriding(num_return_sequences=1)
    response = _Response(body, tools, call)
    if call.streams:
        return Stream(call.request, response.events, response.error_format, named=True)
    return response.whole()
