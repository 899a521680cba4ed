"""`causeway inspect --prompt`: what the model is given for a conversation, and why."""

import sys
from collections.abc import Iterator
from typing import Any

from causeway.base.errors import must_be
from causeway.base.options import Options
from causeway.base.validation import Value
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.checkpoint.tokenizer import read_tokenizer
from causeway.handlers.payload import Payload
from causeway.text.prompts import Prompter
from causeway.text.template import ChatTemplate
from causeway.text.vocabulary import Vocabulary


def prompt_facts(checkpoint: Checkpoint, options: Options, body: Any) -> Iterator[tuple[str, str]]:
    """`body` is a user's text, or a payload with `messages` or `inputs`, and perhaps `tools`."""
    family = str(checkpoint.config.get("model_type"))
    files = read_tokenizer(checkpoint.tokenizer_folder, family, options.trust_remote_code)
    template = ChatTemplate(files, options.chat_template)
    prompter = Prompter(Vocabulary(files), template, sys.maxsize, sys.maxsize)
    if isinstance(body, str):
        body = {"inputs": [{"role": "user", "content": body}] if template.exists else body}
    if not isinstance(body, dict):
        raise must_be("the payload", "an object", body)
    tools = body.pop("tools", None)
    body.pop("tool_choice", None)
    payload = Payload.parse(body, Value, lenient=False)
    variables = {"tools": tools, **(payload.parameters.chat_template_kwargs or {})}
    for prompt in payload.prompts(prefer_messages=True)[0]:
        text, tokens = prompter.tokenize(prompt, variables)
        yield "prompt", repr(text)
        yield "token ids", f"{len(tokens)}: {' '.join(map(str, tokens))}"
    yield from _findings(template) if template.exists else [("template", "none")]


def _findings(template: ChatTemplate) -> Iterator[tuple[str, str]]:
    features = template.features(with_tools=True)
    content = template.features(with_tools=False).content
    form = template.reply_format
    yield "content", {"either": "a string or parts"}.get(content["user"], content["user"])
    yield "system", "opens the user's turn" if content["system"] == "no" else "a turn of its own"
    yield "tools", "listed by the template" if features.tools else "described in the first message"
    if features.arguments:
        ids = "any ids" if features.any_call_id else "ids of nine characters"
        count = "several" if features.several_calls else "one"
        yield "calls", f"{count} to a message, with {ids}, and arguments as {features.arguments}"
        yield "call syntax", repr(form.sample)
    else:
        yield "calls", "written into the assistant's text"
    marks = form.thinking
    yield "reasoning", f"between {marks.start!r} and {marks.end!r}" if marks else "none"
    if features.reasoning:
        yield "thoughts", f"read from {features.reasoning}"
