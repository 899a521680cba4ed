"""Chat as two older kinds of client speak it: OpenAI's with `functions`, and TGI's own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from causeway.base.errors import RequestError, must_be
from causeway.protocols.base import Answer, Json, Stream
from causeway.protocols.openai.chat import ChatCall
from causeway.service.generation import Generation
from causeway.service.results import Completion, Delta
from causeway.service.view import ModelView

# The `text-generation` package sends all of these, null where they are unset.
_TGI_KEYS = {"repetition_penalty", "frequency_penalty", "logit_bias", "tools", "tool_choice", "n"}


def chat_call(body: Mapping[str, Any], model: ModelView) -> ChatCall:
    if body.get("functions") or body.get("function_call"):
        return _FunctionsCall(body, model)
    is_tgi = body.get("model") == "tgi" and body.keys() >= _TGI_KEYS
    return (_TgiCall if is_tgi else ChatCall)(body, model)


class _FunctionsCall(ChatCall):
    """One call at most, under the key `function_call`."""

    def __init__(self, body: Mapping[str, Any], model: ModelView) -> None:
        rest = dict(body)
        functions = rest.pop("functions", None) or []
        choice = rest.pop("function_call", None)
        if not isinstance(functions, list):
            raise must_be("functions", "a list", functions)
        if rest.get("tools"):
            raise RequestError("functions is the older form of tools: give one", "functions")
        rest["tools"] = [{"type": "function", "function": function} for function in functions]
        rest["tool_choice"] = {"function": choice} if isinstance(choice, dict) else choice
        super().__init__(rest | {"parallel_tool_calls": False}, model)

    def _whole(self, index: int, completion: Completion) -> Json:
        return _with_function_call(super()._whole(index, completion), "message")

    def _piece(self, delta: Delta, first: bool, generation: Generation) -> Json:
        return _with_function_call(super()._piece(delta, first, generation), "delta")


def _with_function_call(choice: Json, key: str) -> Json:
    for call in choice[key].pop("tool_calls", ()):
        choice[key]["function_call"] = call["function"]
    if choice.get("finish_reason") == "tool_calls":
        choice["finish_reason"] = "function_call"
    return choice


class _TgiCall(ChatCall):
    """That client wants every key in each delta, one call and not a list, and no [DONE]."""

    def answer(self) -> Answer:
        answer = super().answer()
        return replace(answer, closing=b"") if isinstance(answer, Stream) else answer

    def _piece(self, delta: Delta, first: bool, generation: Generation) -> Json:
        choice = super()._piece(delta, first, generation)
        call = None
        for sent in choice["delta"].get("tool_calls", ())[:1]:
            function = {"name": None} | sent["function"]
            call = {"id": "", "type": "function", **sent, "function": function}
        choice["delta"] |= {"role": "assistant", "tool_calls": call}
        return choice
