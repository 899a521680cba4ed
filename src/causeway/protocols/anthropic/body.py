"""An Anthropic request, as a chat body."""

from collections.abc import Iterator
from typing import Any

from pydantic import Field

from causeway.base.errors import RequestError, must_be
from causeway.base.validation import Integer, Number, Value, option, validate
from causeway.protocols.base import Json
from causeway.protocols.shapes import objects_of
from causeway.service.parameters import KNOWN
from causeway.text.messages import images_in, read_content

# None of these can change a reply.
_INERT = (
    *("metadata", "service_tier", "speed", "cache_control", "inference_geo", "diagnostics"),
    *("user_profile_id", "workspace_id", "context_management"),
)
_BILLING = "x-anthropic-billing-header:"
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
    """The handlers' parameters pass through."""
    rest = {key: value for key, value in given.items() if key not in _INERT}
    extras = {key: rest.pop(key) for key in KNOWN & rest.keys() - Body.model_fields.keys()}
    body = validate(Body, rest, "parameter")
    system = read_content(_without_billing(body.system), "system")
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    referenced = {str(body.tool_choice.get("name"))}
    for n, message in enumerate(objects_of(body.messages, "messages")):
        messages += _messages(message, f"messages[{n}]", referenced)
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
    loaded = (
        one
        for one in body.tools
        if not one.get("defer_loading") or str(one.get("name")) in referenced
    )
    variables = {"enable_thinking": kind != "disabled"} if kind else {}
    if isinstance(extras.get("chat_template_kwargs"), dict):
        variables |= extras.pop("chat_template_kwargs")
    chat = body.model_dump(include=shared, exclude_unset=True) | {
        "messages": messages,
        "continue_final_message": last["role"] == "assistant" and not last.get("tool_calls"),
        "tools": list(map(_tool, loaded)),
        "tool_choice": _choice(body.tool_choice),
        "parallel_tool_calls": not body.tool_choice.get("disable_parallel_tool_use"),
        "chat_template_kwargs": variables or None,
        "thinking_token_budget": body.thinking.get("budget_tokens"),
        "reasoning_effort": body.output_config.get("effort"),
        "response_format": form,
    }
    return chat | extras


def _without_billing(system: Any) -> Any:
    """Claude Code opens it with a line for Anthropic's accounts, which differs at each request."""
    match system:
        case str() if system.startswith(_BILLING):
            return system.partition("\n")[2]
        case [{"text": str(text)} as first, *others] if text.startswith(_BILLING):
            rest = _without_billing(text)
            return [{**first, "text": rest}] * bool(rest) + others
    return system


def _result(content: Any, name: str, referenced: set[str]) -> str:
    """A search for tools answers with references, which bring deferred tools into the prompt."""

    def spelt(part: Any) -> Any:
        if not isinstance(part, dict) or part.get("type") != "tool_reference":
            return part
        referenced.add(tool := str(part.get("tool_name")))
        return {"type": "text", "text": f"The tool {tool} is now available."}

    return read_content(list(map(spelt, content)) if isinstance(content, list) else content, name)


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


def _messages(message: Json, name: str, referenced: set[str]) -> Iterator[Json]:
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
                result = _result(
                    block.get("content") or "", f"{name}.content[{n}].content", referenced
                )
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
