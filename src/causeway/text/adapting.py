"""Rewriting a conversation into a form that its template can render whole."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from causeway.text.messages import IMAGE, Message, Parts

Form = Literal["a string", "parts", "either", "no"]
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

_INSTRUCTIONS = (
    "You can call these functions:\n{tools}\nTo call one, reply with\n<tool_call>\n"
    '{{"name": <its name>, "arguments": <a JSON object>}}\n</tool_call>'
)


@dataclass(frozen=True)
class TemplateFeatures:
    """What a template renders. The defaults leave a conversation as it is."""

    content: Mapping[str, Form] = field(default_factory=dict)  # by role; "no" if it loses the role
    later_system: bool = True  # a system message that is not the first
    repeated_roles: bool = True
    tools: bool = True
    arguments: Literal["an object", "a string"] | None = "an object"  # None: it renders no calls
    beside_calls: str | None = ""  # the content of a message that has only calls
    text_with_calls: bool = True
    several_calls: bool = True  # in one message
    any_call_id: bool = True  # otherwise nine letters and digits, as Mistral's insist
    reasoning: str | None = None  # the key of a message that it reads that from
    sparse: bool = True  # it copes with a call, a result or a tool that lacks an optional key

    def concessions(self) -> Iterator["TemplateFeatures"]:
        """Yield these features, then ever plainer ones, to try when a template refuses."""
        yield self
        yield (plain := replace(self, sparse=False, later_system=False, repeated_roles=False))
        yield (plain := replace(plain, text_with_calls=False, several_calls=False))
        yield (plain := replace(plain, arguments=None))
        yield replace(plain, tools=False)


def adapt(
    messages: Sequence[Message], tools: Any, features: TemplateFeatures
) -> tuple[list[Message], Any]:
    """Rewrite a conversation in the roles that a template knows, losing no text or call."""
    adapted = [_with_reasoning(message, features.reasoning) for message in messages]
    if any("tool_calls" in message or message["role"] == "tool" for message in adapted):
        adapted = list(_with_calls(adapted, features))
    if tools and not features.tools:
        adapted[0] = _prefixed(adapted[0], _described(tools))
        tools = None
    elif isinstance(tools, list | tuple) and not features.sparse:
        tools = list(map(_completed, tools))
    return _merged(adapted, features), tools


def with_forms(messages: Sequence[Message], features: TemplateFeatures) -> list[Message]:
    """Give each message's content as a string or as parts, whichever the template reads."""

    def content(message: Message) -> object:
        text = message["content"]
        form = features.content.get(message["role"], features.content.get("user"))
        if not text and "tool_calls" in message and form != "parts":
            return features.beside_calls
        if IMAGE in text:
            pieces = getattr(text, "texts", None) or filter(None, re.split(f"({IMAGE})", text))
            return [
                {"type": "image"} if p == IMAGE else {"type": "text", "text": p} for p in pieces
            ]
        if form == "parts" or (form == "either" and isinstance(text, Parts)):
            return [{"type": "text", "text": part} for part in getattr(text, "texts", [text])]
        return str(text)

    return [{**message, "content": content(message)} for message in messages]


def _with_reasoning(message: Message, key: str | None) -> Message:
    given = next((message[name] for name in REASONING_KEYS if message.get(name)), None)
    return {key: given, **message} if key and given else message


def _prefixed(message: Message, *texts: str) -> Message:
    joined = "\n\n".join(filter(None, (*texts, message["content"])))
    return {**message, "content": joined} if texts else message


def _merged(messages: Sequence[Message], features: TemplateFeatures) -> list[Message]:
    """Move each system message that the template would drop into a user's turn."""
    turns: list[list[Message]] = []
    opens_turn = False
    for index, message in enumerate(messages):
        role = message["role"]
        if role == "developer" and features.content.get(role) == "no":
            role = "system"
        is_lost = features.content.get("system") == "no" or (
            index > 0 and not features.later_system
        )
        is_folded = role == "system" and is_lost
        last = turns[-1][-1] if turns else {}
        if is_folded and not (len(turns) == 1 and last["role"] == "system"):
            role = "user"
        is_plain = role != "tool" and "tool_calls" not in last and "tool_calls" not in message
        must_join = opens_turn or is_folded or not features.repeated_roles
        if not (last.get("role") == role and is_plain and must_join):
            turns.append([])
        turns[-1].append({**message, "role": role})
        opens_turn = is_folded
    return [_prefixed(last, *(one["content"] for one in earlier)) for *earlier, last in turns]


def _described(tools: Any) -> str:
    listed = tools if isinstance(tools, list | tuple) else [tools]
    functions = (tool.get("function", tool) if isinstance(tool, dict) else tool for tool in listed)
    return _INSTRUCTIONS.format(tools="\n".join(map(_json, functions)))


def _completed(tool: Any) -> Any:
    if not isinstance(tool, dict) or not isinstance(function := tool.get("function"), dict):
        return tool
    schema = function.get("parameters")
    schema = {"type": "object", "properties": {}, "required": []} | (
        schema if isinstance(schema, dict) else {}
    )
    described = {"description": function.get("description") or "", "parameters": schema}
    return {"type": "function", **tool, "function": function | described}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _with_calls(messages: Sequence[Message], features: TemplateFeatures) -> Iterator[Message]:
    unanswered: list[Message] = []
    waiting: list[Message] = []  # calls that go one to a message, each before its result
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            given = message.get("tool_call_id")
            identity = given and _call_id(given, features)
            call = next((c for c in unanswered if not given or c.get("id") == identity), None)
            unanswered = [other for other in unanswered if other is not call]
            if call in waiting:
                waiting.remove(call)
                yield {"role": "assistant", "content": "", "tool_calls": [call]}
            yield _result(
                {**message, "tool_call_id": identity} if given else message, call, features
            )
            continue
        yield from ({"role": "assistant", "content": "", "tool_calls": [c]} for c in waiting)
        waiting = []
        given = message.get("tool_calls", ())
        unanswered = calls = [_call(call, f"{index} {n}", features) for n, call in enumerate(given)]
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        if not calls:
            yield message
        elif features.arguments is None:
            written = (f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in calls)
            yield rest | {"content": message["content"] + "".join(written)}
        else:
            if message["content"] and not features.text_with_calls:
                yield rest
                rest = {"role": message["role"], "content": ""}
            waiting = [] if features.several_calls else calls[1:]
            yield rest | {"tool_calls": calls[: len(calls) - len(waiting)]}
    yield from ({"role": "assistant", "content": "", "tool_calls": [c]} for c in waiting)


def _result(message: Message, call: Message | None, features: TemplateFeatures) -> Message:
    if features.arguments is None or features.content.get("tool") == "no":
        return {
            "role": "user",
            "content": f"<tool_response>\n{message['content']}\n</tool_response>",
        }
    if call is None or (features.sparse and features.any_call_id):
        return message
    return {"tool_call_id": call["id"], "name": call["function"]["name"], **message}


def _call_id(given: object, features: TemplateFeatures) -> object:
    if features.any_call_id or re.fullmatch("[A-Za-z0-9]{9}", str(given)):
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]


def _call(call: Message, place: str, features: TemplateFeatures) -> Message:
    given = call["function"]["arguments"]
    arguments: object = _as_object(given)
    if features.arguments == "a string":
        arguments = given if arguments and isinstance(given, str) else _json(arguments)
    adapted = {**call, "function": {**call["function"], "arguments": arguments}}
    if features.sparse and features.any_call_id:
        return adapted
    identity = call.get("id") or _call_id(place, replace(features, any_call_id=False))
    return {"type": "function", **adapted, "id": _call_id(identity, features)}


def _as_object(given: object) -> object:
    """Parse a call's arguments. Text that is not a JSON object is kept under one key."""
    try:
        parsed = json.loads(given.strip() or "null") if isinstance(given, str) else given
    except (ValueError, RecursionError):
        parsed = given
    return {} if parsed is None else parsed if isinstance(parsed, Mapping) else {"arguments": given}
