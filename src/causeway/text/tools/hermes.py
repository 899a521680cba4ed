"""Hermes and Qwen: <tool_call>{"name": ..., "arguments": ...}</tool_call>."""

from causeway.text.tools.json_calls import JsonSyntax


class Hermes(JsonSyntax):
    opener = "<tool_call>"
    closer = "</tool_call>"
    markers = (opener, closer)
