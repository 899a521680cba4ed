"""A request to `/v1/responses`, as a chat body."""

from typing import Any, Literal

from pydantic import Field

from causeway.base.errors import RequestError, brief
from causeway.base.validation import Integer, Number, Value, option, validate
from causeway.protocols.base import Json
from causeway.protocols.openai.bodies import without_inert
from causeway.protocols.openai.responses_tools import Toolbox
from causeway.protocols.shapes import objects_of
from causeway.service.parameters import KNOWN
from causeway.text.messages import read_content

_STATEFUL = ("previous_response_id", "conversation", "prompt", "background", "context_management")
_NO_STATE = "this server keeps no responses, so send the whole conversation as input"
_INERT = ("stream_options", "max_tool_calls", "image", "background_options")
_LOGPROBS = "message.output_text.logprobs"


class Body(Value):
    model: str | None = None
    input: str | list[Any] = Field(title="a text or a list of items")
    instructions: str | None = None
    max_output_tokens: Integer | None = option(None, ge=1)
    temperature: Number | None = None
    top_p: Number | None = None
    top_logprobs: Integer | None = option(None, ge=0)
    include: list[str] = option([], allowed="a list of strings")
    stream: bool = False
    tools: list[dict[str, Any]] = option([], allowed="a list of tools")
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: dict[str, Any] = option({})
    reasoning: dict[str, Any] = option({})
    truncation: Literal["auto", "disabled"] = "disabled"


def read_body(given: Json) -> tuple[Body, Toolbox, Json]:
    """It, its tools, and the chat body it stands for. The handlers' parameters pass through."""
    rest = {key: value for key, value in without_inert(given).items() if key not in _INERT}
    for key in _STATEFUL:
        if rest.pop(key, None):
            raise RequestError(f"{key} is not supported: {_NO_STATE}", key)
    extras = {key: rest.pop(key) for key in KNOWN & rest.keys() - Body.model_fields.keys()}
    body = validate(Body, rest, "parameter")
    opening = [{"role": "system", "content": body.instructions}] if body.instructions else []
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    items = objects_of(items, "input")
    added = (item.get("tools") for item in items if item.get("type") == "additional_tools")
    tools = Toolbox(body.tools + [tool for one in added for tool in objects_of(one, "input.tools")])
    shared = {"model", "stream", "temperature", "top_p", "parallel_tool_calls", "top_logprobs"}
    chat = body.model_dump(include=shared) | {
        "messages": opening + _messages(items, tools),
        "max_tokens": body.max_output_tokens,
        "logprobs": _LOGPROBS in body.include or bool(body.top_logprobs),
        "tools": tools.functions,
        "tool_choice": _choice(body.tool_choice, tools),
        "response_format": body.text.get("format"),
        "verbosity": body.text.get("verbosity"),
        "reasoning_effort": body.reasoning.get("effort"),
    }
    return body, tools, chat | extras


def _choice(choice: Any, toolbox: Toolbox) -> Any:
    if not isinstance(choice, dict):
        return choice
    if choice.get("type") != "allowed_tools":
        return toolbox.function(choice)
    tools = list(map(toolbox.function, objects_of(choice.get("tools"), "tool_choice.tools")))
    return {"type": "allowed_tools", "allowed_tools": {"mode": choice.get("mode"), "tools": tools}}


def _messages(items: list[Json], tools: Toolbox) -> list[Json]:
    """An assistant's reasoning, text and calls are several items, which become one message."""
    messages: list[Json] = []

    def turn(*before: str) -> Json:
        """The last message, if it is the assistant's and has none of these keys yet."""
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or last.keys() & before:
            messages.append({"role": "assistant"})
        return messages[-1]

    for n, item in enumerate(items):
        match item.get("type") or "message":
            case "message":
                content = read_content(item.get("content"), f"input[{n}].content")
                if item.get("role") == "assistant":
                    turn("content")["content"] = content
                else:
                    messages.append({"role": item.get("role"), "content": content})
            case "reasoning":
                parts = objects_of(item.get("content") or item.get("summary") or [], f"input[{n}]")
                thought = "\n".join(str(part.get("text", "")) for part in parts)
                turn("content", "tool_calls", "reasoning_content")["reasoning_content"] = thought
            case "function_call" | "custom_tool_call":
                function = tools.called(item)
                call = {"id": item.get("call_id"), "type": "function", "function": function}
                turn().setdefault("tool_calls", []).append(call)
            case "function_call_output" | "custom_tool_call_output":
                result = read_content(item.get("output"), f"input[{n}].output")
                messages.append(
                    {"role": "tool", "tool_call_id": item.get("call_id"), "content": result}
                )
            case "additional_tools":  # they join the body's own
                pass
            case kind:
                fix = _NO_STATE if kind == "item_reference" else "leave it out"
                raise RequestError(
                    f"an item of type {brief(kind)} is not supported: {fix}", "input"
                )
    return messages
