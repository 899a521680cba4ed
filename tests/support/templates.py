"""Chat templates with one quirk each."""

from causeway.checkpoint.tokenizer import TokenizerFiles
from causeway.text.template import ChatTemplate

LISTING = "{% if tools %}Functions: {{ tools | tojson }}{% endif %}"
_TYPES = {"port": "string", "code": "string", "days": "integer", "near": "array"}
_TIDE = {"type": "object", "properties": {key: {"type": kind} for key, kind in _TYPES.items()}}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "parameters": _TIDE}},
    {"type": "function", "function": {"name": "clock", "parameters": {"type": "object"}}},
]


def turns(body="{{ m.content }}", head=LISTING, calls=None):
    """`body` renders a message `m`. `calls` is a text before them, each call `c`, and one after."""
    if calls:
        before, call, after = calls
        each = f"{{% for c in m.tool_calls %}}{call}{{% endfor %}}"
        body += f"{{% if m.tool_calls %}}{before}{each}{after}{{% endif %}}"
    return (
        f"{head}{{% for m in messages %}}({{{{ m.role }}}}) {body}</s>{{% endfor %}}"
        "{% if add_generation_prompt %}(assistant) {% endif %}"
    )


def chat_template(source):
    return ChatTemplate(TokenizerFiles(None, {}, {"default": source}), None)
