"""Llama 3: {"name": ..., "parameters": ...}, alone or after <|python_tag|>."""

from causeway.text.tools.json_calls import JsonSyntax


class Llama(JsonSyntax):
    opener = "<|python_tag|>"
    markers = (opener,)
