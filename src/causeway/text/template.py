"""A checkpoint's chat template, which renders all of a conversation or refuses it."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from causeway.base.errors import RequestError, first_line
from causeway.checkpoint.tokenizer import TokenizerFiles
from causeway.text.adapting import TemplateFeatures, adapt, with_forms
from causeway.text.jinja import compile_template, read_override
from causeway.text.messages import IMAGE, Message
from causeway.text.probes import Prober
from causeway.text.reasoning import thinking_of
from causeway.text.tools.parser import ReplyFormat

CONTINUE = "continue_final_message"  # a variable, as in transformers
_TRACER = "Qz7x{}x"
_TRACERS = re.compile(_TRACER.format(r"(\d+)"))


class TemplateRefusal(RequestError):
    """The template will not render these messages."""


class ChatTemplate:
    def __init__(self, files: TokenizerFiles, override: str | os.PathLike[str] | None) -> None:
        self._sources = {"default": read_override(override)} if override else files.templates
        self._named_tokens = files.named_tokens
        self._features: dict[str, TemplateFeatures] = {}

    @property
    def exists(self) -> bool:
        return "default" in self._sources

    @property
    def source(self) -> str:
        return self._sources.get("default", "")

    def features(self, with_tools: bool) -> TemplateFeatures:
        return self._features_of(self._source_for(with_tools))

    def _features_of(self, source: str) -> TemplateFeatures:
        if source not in self._features:
            self._features[source] = self._prober(source).features()
        return self._features[source]

    @functools.cached_property
    def reply_format(self) -> ReplyFormat:
        if not self.exists:
            return ReplyFormat()
        sample = self._prober(self._source_for(True)).sample_calls(self.features(True))
        return ReplyFormat(thinking_of(self.source), sample)

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """Render a conversation as text, up to where the assistant's reply begins."""
        with_tools = bool(variables.get("tools"))
        source = self._source_for(with_tools)
        if any(IMAGE in message["content"] for message in messages):
            source = self._sources.get("images", source)  # the processor's own, if it differs
        refusal = None
        tried: list[object] = []
        for features in self._features_of(source).concessions():
            adapted = adapt(messages, variables.get("tools"), features)
            if adapted in tried:
                continue
            tried.append(adapted)
            try:
                return self._whole(source, adapted[0], features, {**variables, "tools": adapted[1]})
            except TemplateRefusal as error:
                refusal = refusal or error
        assert refusal
        raise refusal

    def _whole(
        self,
        source: str,
        messages: list[Message],
        features: TemplateFeatures,
        variables: Mapping[str, Any],
    ) -> str:
        """Render a conversation, and check with tracers that the template dropped none of it."""
        text = self._run(source, with_forms(messages, features), variables)
        traced, tools, wanted = _traced(messages, variables["tools"])
        with_tracers = self._try(
            source, with_forms(traced, features), {**variables, "tools": tools}
        )
        seen = set(_TRACERS.findall(with_tracers))
        if with_tracers and (lost := [what for n, what in enumerate(wanted) if str(n) not in seen]):
            raise TemplateRefusal(
                f"the chat template leaves {lost[0]} out of the prompt: "
                "take it out, or give another template with the chat_template option",
                "messages",
            )
        return (
            self._left_open(source, messages, features, variables)
            if variables.get(CONTINUE)
            else text
        )

    def _left_open(
        self,
        source: str,
        messages: list[Message],
        features: TemplateFeatures,
        variables: Mapping[str, Any],
    ) -> str:
        """Render up to the end of the last message's text, so that the reply continues it."""
        *earlier, last = messages
        end = _TRACER.format("end")
        marked = [*earlier, {**last, "content": f"{last['content']}{end} "}]
        ended = {**variables, "add_generation_prompt": False}
        text, _, after = self._run(source, with_forms(marked, features), ended).rpartition(end)
        return text if after.startswith(" ") else text.rstrip()  # as the template trims

    def _source_for(self, with_tools: bool) -> str:
        name = "tool_use" if with_tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise RequestError(
                "this checkpoint has no chat template: send plain text, or give one with the "
                "chat_template option (a string or a file)",
                "messages",
            )
        return self._sources[name]

    def _prober(self, source: str) -> Prober:
        return Prober(functools.partial(self._try, source))

    def _try(self, source: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        try:
            return self._run(source, messages, variables)
        except TemplateRefusal:
            return ""

    def _run(self, source: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return compile_template(source).render(
                {**self._named_tokens, **defaults, **variables, "messages": messages}
            )
        except Exception as error:  # a template is a program, and can fail as any can
            raise TemplateRefusal(
                f"the chat template refused these messages: {first_line(error)}", "messages"
            ) from None


def _traced(messages: Sequence[Message], tools: Any) -> tuple[list[Message], Any, list[str]]:
    """Put a numbered tracer after each text and function name, and return what each marks."""
    wanted: list[str] = []

    def after(text: str, what: str) -> str:
        wanted.append(what)
        return text + _TRACER.format(len(wanted) - 1)

    def function(entry: Any, what: str) -> Any:
        inner = entry.get("function") if isinstance(entry, Mapping) else None
        if not isinstance(inner, Mapping) or not isinstance(name := inner.get("name"), str):
            return entry
        return {**entry, "function": {**inner, "name": after(name, f"{what} {name!r}")}}

    traced: list[Message] = []
    for message in messages:
        changed = dict(message)
        if message["content"].replace(IMAGE, "").strip():
            changed["content"] = after(
                message["content"], f"the text of a {message['role']!r} message"
            )
        if "tool_calls" in message:
            changed["tool_calls"] = [function(call, "a call of") for call in message["tool_calls"]]
        traced.append(changed)
    if isinstance(tools, list | tuple):
        tools = [function(tool, "the tool") for tool in tools]
    return traced, tools, wanted
