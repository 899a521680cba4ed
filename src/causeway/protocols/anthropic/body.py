"""An Anthropic request, as a chat body."""

from collections.abc import Iterator
from typing import Any

from pydantic import Field

from causeway.base.errors import RequestError, must_be
from causeway.base.validation import Integer, Number, Value, option, validate
from causeway.protocols.base import Json
from causeway.protocols.shapes import objects_of
from causeway.text.messages import images_in, read_content

# None of these can change a reply.
_INERT = (
    *("metadata", "service_tier", "speed", "cache_control", "inference_geo", "diagnostics"),
    *("user_profile_id", "workspace_id", "context_management"),
)
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class Body(Value):
    model: str | None = None
    messages: list[Any] = Field(min_length=1, title="a non-empty list of messages")
    max_tokens: Integer | None = option(None, ge=0)
    system: Any = option("", "A text, or a list of text blocks.")
    stream: bool = False
    stop_sequences: list[str] = option([], allowed="a list of strings")
    temperature: Number | None = None
    top_p: Number | None = None
    top_k: Integer | None = None
    seed: Integer | None = None
    cache_salt: str | None = None
    tools: list[dict[str, Any]] = option([], allowed="a list of tools")
    tool_choice: dict[str, Any] = option({})
    thinking: dict[str, Any] = option({})
    output_config: dict[str, Any] = option({})
    output_format: dict[str, Any] | None = None


def chat_body(given: Json) -> Json:
    body = validate(Body, {k: v for k, v in given.items() if k not in _INERT}, "parameter")
    system = read_content(body.system, "system")
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    for n, message in enumerate(objects_of(body.messages, "messages")):
        messages += _messages(message, f"messages[{n}]")
    last = messages[-1]
    kind = body.thinking.get("type")
    form = body.output_config.get("format") or body.output_format
    shared = {
        "model",
        "max_tokens",
        "stream",
        "stop_sequences",
        "temperature",
        "top_p",
        "top_k",
        "seed",
        "cache_salt",
    }
    return body.model_dump(include=shared) | {
        "messages": messages,
        "continue_final_message": last["role"] == "assistant" and not last.get("tool_calls"),
        "tools": list(map(_tool, body.tools)),
        "tool_choice": _choice(body.tool_choice),
        "parallel_tool_calls": not body.tool_choice.get("disable_parallel_tool_use"),
        "chat_template_kwargs": {"enable_thinking": kind != "disabled"} if kind else None,
        "thinking_token_budget": body.thinking.get("budget_tokens"),
        "reasoning_effort": body.output_config.get("effort"),
        "response_format": form,
    }


def _tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise RequestError(
            "tools that Anthropic runs or defines are not supported: give each an input_schema",
            "tools",
        )
    described = {key: tool[key] for key in ("name", "description", "strict") if key in tool}
    return {"type": "function", "function": described | {"parameters": tool.get("input_schema")}}


def _choice(choice: Json) -> object:
    kind = str(choice.get("type", "auto"))
    if kind == "tool":
        return {"type": "function", "function": {"name": choice.get("name")}}
    if kind not in _CHOICES:
        raise must_be("tool_choice.type", "auto, any, tool or none", kind)
    return _CHOICES[kind]


def _messages(message: Json, name: str) -> Iterator[Json]:
    """Each tool result is a message of its own, before the rest."""
    content = message.get("content")
    if not isinstance(content, list):
        yield {"role": message.get("role"), "content": content}
        return
    texts = []
    thoughts = []
    calls = []
    for n, block in enumerate(objects_of(content, f"{name}.content")):
        match block.get("type"):
            case "tool_result":
                result = read_content(block.get("content") or "", f"{name}.content[{n}].content")
                if block.get("is_error") and not images_in(result):
                    result = f"Error: {result}"
                yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": result}
            case "tool_use":
                function = {"name": block.get("name"), "arguments": block.get("input")}
                calls.append({"id": block.get("id"), "type": "function", "function": function})
            case "thinking" | "redacted_thinking":
                thoughts.append(str(block.get("thinking") or ""))
            case _:
                texts.append(block)
    if texts or calls or thoughts or not content:
        yield {
            "role": message.get("role"),
            "content": read_content(texts, f"{name}.content"),
            "reasoning_content": "\n".join(thoughts) or None,
            "tool_calls": calls,
        }
