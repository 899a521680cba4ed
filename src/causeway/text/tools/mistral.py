"""Mistral: [TOOL_CALLS] and then a JSON list of calls, or name[ARGS]{...}."""

from causeway.text.tools.json_calls import JsonSyntax


class Mistral(JsonSyntax):
    opener = "[TOOL_CALLS]"
    markers = (opener, "[ARGS]")
    head = JsonSyntax.head + r"|([\w.-]+)\[ARGS\]"
    lead_in = JsonSyntax.lead_in + r"|[\w.-]*(\[[ARGS]*\]?)?"
