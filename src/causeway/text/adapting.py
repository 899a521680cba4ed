"""Rewriting a conversation into a form that its template can render whole."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from causeway.text.messages import Message, Parts

Form = Literal["a string", "parts", "either", "no"]
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

_INSTRUCTIONS = (
    "You can call these functions:\n{tools}\nTo call one, reply with\n<tool_call>\n"
    '{{"name": <its name>, "arguments": <a JSON object>}}\n</tool_call>'
)


@dataclass(frozen=True)
class Abilities:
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

    def concessions(self) -> Iterator["Abilities"]:
        """Itself, then ever plainer forms, for what no probe foresaw."""
        yield self
        yield (plain := replace(self, sparse=False, later_system=False, repeated_roles=False))
        yield (plain := replace(plain, text_with_calls=False, several_calls=False))
        yield (plain := replace(plain, arguments=None))
        yield replace(plain, tools=False)


def adapt(messages: Sequence[Message], tools: Any, able: Abilities) -> tuple[list[Message], Any]:
    """Every text, call and tool is kept. Contents are still strings: see `with_forms`."""
    adapted = [_with_reasoning(message, able.reasoning) for message in messages]
    if any("tool_calls" in message or message["role"] == "tool" for message in adapted):
        adapted = list(_with_calls(adapted, able))
    if tools and not able.tools:
        adapted[0] = _prefixed(adapted[0], _described(tools))
        tools = None
    elif isinstance(tools, list | tuple) and not able.sparse:
        tools = list(map(_completed, tools))
    return _merged(adapted, able), tools


def with_forms(messages: Sequence[Message], able: Abilities) -> list[Message]:
    """Each content as a string or as parts, whichever the template reads."""

    def content(message: Message) -> object:
        text = message["content"]
        form = able.content.get(message["role"], able.content.get("user"))
        if not text and "tool_calls" in message and form != "parts":
            return able.beside_calls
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


def _merged(messages: Sequence[Message], able: Abilities) -> list[Message]:
    """A system message that the template would lose opens the next user's turn, or is one."""
    turns: list[list[Message]] = []
    opens_turn = False
    for index, message in enumerate(messages):
        role = message["role"]
        if role == "developer" and able.content.get(role) == "no":
            role = "system"
        is_lost = able.content.get("system") == "no" or (index > 0 and not able.later_system)
        is_folded = role == "system" and is_lost
        last = turns[-1][-1] if turns else {}
        if is_folded and not (len(turns) == 1 and last["role"] == "system"):
            role = "user"
        is_plain = role != "tool" and "tool_calls" not in last and "tool_calls" not in message
        must_join = opens_turn or is_folded or not able.repeated_roles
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


def _with_calls(messages: Sequence[Message], able: Abilities) -> Iterator[Message]:
    unanswered: list[Message] = []
    waiting: list[Message] = []  # calls that go one to a message, each before its result
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            given = message.get("tool_call_id")
            identity = given and _call_id(given, able)
            call = next((c for c in unanswered if not given or c.get("id") == identity), None)
            unanswered = [other for other in unanswered if other is not call]
            if call in waiting:
                waiting.remove(call)
                yield {"role": "assistant", "content": "", "tool_calls": [call]}
            yield _result({**message, "tool_call_id": identity} if given else message, call, able)
            continue
        yield from ({"role": "assistant", "content": "", "tool_calls": [c]} for c in waiting)
        waiting = []
        given = message.get("tool_calls", ())
        unanswered = calls = [_call(call, f"{index} {n}", able) for n, call in enumerate(given)]
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        if not calls:
            yield message
        elif able.arguments is None:
            written = (f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in calls)
            yield rest | {"content": message["content"] + "".join(written)}
        else:
            if message["content"] and not able.text_with_calls:
                yield rest
                rest = {"role": message["role"], "content": ""}
            waiting = [] if able.several_calls else calls[1:]
            yield rest | {"tool_calls": calls[: len(calls) - len(waiting)]}
    yield from ({"role": "assistant", "content": "", "tool_calls": [c]} for c in waiting)


def _result(message: Message, call: Message | None, able: Abilities) -> Message:
    if able.arguments is None or able.content.get("tool") == "no":
        return {
            "role": "user",
            "content": f"<tool_response>\n{message['content']}\n</tool_response>",
        }
    if call is None or (able.sparse and able.any_call_id):
        return message
    return {"tool_call_id": call["id"], "name": call["function"]["name"], **message}


def _call_id(given: object, able: Abilities) -> object:
    if able.any_call_id or re.fullmatch("[A-Za-z0-9]{9}", str(given)):
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]


def _call(call: Message, place: str, able: Abilities) -> Message:
    given = call["function"]["arguments"]
    arguments: object = _as_object(given)
    if able.arguments == "a string":
        arguments = given if arguments and isinstance(given, str) else _json(arguments)
    adapted = {**call, "function": {**call["function"], "arguments": arguments}}
    if able.sparse and able.any_call_id:
        return adapted
    identity = call.get("id") or _call_id(place, replace(able, any_call_id=False))
    return {"type": "function", **adapted, "id": _call_id(identity, able)}


def _as_object(given: object) -> object:
    """What is not an object, such as JSON that ran out of tokens, is kept under one key."""
    try:
        parsed = json.loads(given.strip() or "null") if isinstance(given, str) else given
    except (ValueError, RecursionError):
        parsed = given
    return {} if parsed is None else parsed if isinstance(parsed, Mapping) else {"arguments": given}
