"""For each chat template in a folder: render tool calls, read them back, and compare."""

import argparse
import json
from pathlib import Path

from causeway import RequestError
from causeway.checkpoint.tokenizer import TokenizerFiles
from causeway.text.prompts import Chat
from causeway.text.reasoning import CHANNELS
from causeway.text.template import ChatTemplate
from causeway.text.tools.parser import ReplyParser
from causeway.text.tools.samples import cut_out

TYPES = {"port": "string", "code": "string", "days": "integer", "deep": "boolean"}
TYPES |= {"tags": "array", "options": "object"}
SCHEMAS = {
    name: {
        "type": "object",
        "properties": {key: {"type": kind, "description": "Any."} for key, kind in types.items()},
        "required": [],
    }
    for name, types in (("get_tide", TYPES), ("clock", {}))
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Any.", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
NESTED = {"code": "12", "deep": True, "tags": ["a", "b"], "options": {"x": 1.5}}
TRIALS = [
    [("get_tide", {"port": "Tromsø", "days": 2})],
    [("clock", {})],
    [("get_tide", NESTED), ("clock", {})],
    [("get_tide", {"port": 'a "b"\n <c> {d'})],
]


def reply_with(template: ChatTemplate, calls: list[tuple[str, dict]]) -> str:
    def turn(*said: dict) -> str:
        chat = Chat.parse([{"role": "user", "content": "ASKED"}, *said])
        variables = {"tools": TOOLS, "add_generation_prompt": not said}
        return template.render(chat.messages, variables).rpartition("ASKED")[2]

    made = [
        {"id": f"a1b2c3d4{n}", "type": "function", "function": {"name": name, "arguments": given}}
        for n, (name, given) in enumerate(calls)
    ]
    calling = turn({"role": "assistant", "tool_calls": made})
    if template.reply_format.thinking == CHANNELS:
        return calling.removeprefix(turn())
    return cut_out(calling, turn({"role": "assistant", "content": "SAID"}), turn(), "SAID")


def read(template: ChatTemplate, pieces: list[str]) -> list[tuple[str, dict]]:
    parser = ReplyParser(template.reply_format, SCHEMAS)
    for piece in pieces:
        parser.add(piece)
    parser.finish()
    return [(call.name, json.loads(call.arguments)) for call in parser.parts.calls]


def fault(template: ChatTemplate) -> str | None:
    for trial in TRIALS:
        calls = trial if template.features(True).several_calls else trial[:1]
        try:
            text = reply_with(template, calls)
            splits = [list(text), *([text[:at], text[at:]] for at in range(len(text) + 1))]
            if any(read(template, pieces) != calls for pieces in splits):
                return f"misreads {text!r}"
        except (RequestError, ValueError) as error:
            return str(error)
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of .jinja files")
    files = sorted(parser.parse_args().folder.glob("*.jinja"))
    faults = {}
    for file in files:
        tokens = {"bos_token": "<s>", "eos_token": "</s>"}
        template = ChatTemplate(TokenizerFiles(None, tokens, {"default": file.read_text()}), None)
        if template.features(True).arguments:
            faults[file.stem] = fault(template)
    for name in filter(faults.get, faults):
        print(f"{name}: {faults[name][:150]}")
    sound = sum(found is None for found in faults.values())
    print(f"Of {len(files)} templates, {len(faults)} render calls, and {sound} are read back")
