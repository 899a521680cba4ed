"""Two sample calls, and how families write them. A syntax is learnt from such a text."""

import json
import re
from itertools import takewhile

NAMES = ("Qz7first", "Qz7second")
CALL_IDS = ("Qz7callid", "Qz7calli2")
ARGUMENTS: dict[str, object] = {"Qz7akey": "Qz7value", "Qz7bkey": 7357}
_SCHEMA = {
    "type": "object",
    "properties": {
        key: {"type": kind, "description": "Any."}
        for key, kind in zip(ARGUMENTS, ("string", "integer"), strict=True)
    },
    "required": list(ARGUMENTS),
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Any.", "parameters": _SCHEMA}}
    for name in NAMES
]

# The units that texts are compared in: a tag, a word, white space or one other character.
UNIT = re.compile(r"<[^<>\s]*>|\[/?[A-Z_]+\]|\w+|\s+|.", re.S)


def shared_units(*texts: str) -> str:
    """Return the opening that all the samples share."""
    columns = zip(*map(UNIT.findall, texts), strict=False)
    return "".join(units[0] for units in takewhile(lambda units: len(set(units)) == 1, columns))


def cut_out(calls: str, answer: str, prompt: str, content: str) -> str:
    """Return the part of a rendered turn with `calls` that the model itself would write.

    `answer` is that turn with `content` in their place, and `prompt` is what leads up to it.
    """
    start = max(len(shared_units(calls, other)) for other in (answer, prompt))
    end_of_turn = answer.partition(content)[2].strip()
    return calls[start:].strip().removesuffix(end_of_turn)


def _write(call: str, before: str = "", between: str = "", after: str = "", tag: str = "") -> str:
    arguments = json.dumps(ARGUMENTS)
    slots = {
        "json": arguments,
        "keywords": ", ".join(f"{key}={value!r}" for key, value in ARGUMENTS.items()),
        "tags": "".join(tag.format(key=key, value=value) for key, value in ARGUMENTS.items()),
    }
    calls = (
        call.format(
            name=name, id=id, object=f'{{"name": "{name}", "arguments": {arguments}}}', **slots
        )
        for name, id in zip(NAMES, CALL_IDS, strict=True)
    )
    return before + between.join(calls) + after


HERMES = _write("<tool_call>\n{object}\n</tool_call>")  # Qwen's too
# Read after the template's own. A fine-tune may have learnt another, and some templates show none.
USUAL = (
    _write("{object}"),  # Llama 3, and every call that a grammar forces
    HERMES,
    _write(
        "<tool_call><function={name}>{tags}</function></tool_call>",
        tag="<parameter={key}>\n{value}\n</parameter>",
    ),  # Qwen3-Coder
    _write(
        "<tool_call>{name}{tags}</tool_call>",
        tag="<arg_key>{key}</arg_key><arg_value>{value}</arg_value>",
    ),  # GLM
    _write("{object}", "[TOOL_CALLS]"),  # Mistral, in its three generations
    _write("[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]{json}"),
    _write("[TOOL_CALLS]{name}[ARGS]{json}"),
    _write("{object}", "<|python_tag|>"),  # Llama
    _write("<function={name}>{json}</function>"),
    _write("{name}({keywords})", "[", ", ", "]"),
    _write("{name}({keywords})", "<|python_start|>[", ", ", "]<|python_end|>"),
    _write("{name}({keywords})", "<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),  # LFM
    _write("{object}", "<|tool_call|>", "", "<|/tool_call|>"),  # Granite 3, Phi-4
    _write("{object}", "functools"),  # Phi-4-mini
    _write(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n{json}\n```<｜tool▁call▁end｜>",
        before="<｜tool▁calls▁begin｜>",
        after="<｜tool▁calls▁end｜>",
    ),  # DeepSeek
)
