"""`/v1/chat/completions`."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from causeway.base.errors import RequestError
from causeway.base.validation import Integer, option
from causeway.protocols.base import Json
from causeway.protocols.openai.calls import Call, Choice, Envelope, Fields
from causeway.protocols.shapes import Message, Shape, WrittenParameters
from causeway.service.generation import Generation
from causeway.service.inputs import Prompts
from causeway.service.parameters import alternatives_count
from causeway.service.results import Completion, Delta, Token
from causeway.service.view import ModelView
from causeway.text.messages import followed_by
from causeway.text.prompts import Chat
from causeway.text.template import CONTINUE
from causeway.text.tools.choice import ToolChoice
from causeway.text.tools.parser import ReplyParser


class ChatFields(Fields):
    logprobs: bool = False
    top_logprobs: Integer | None = alternatives_count("Report this many of the likeliest tokens.")
    tools: list[Any] = option([], "Functions that the model may call.")
    tool_choice: Any = option("auto", "none, auto, required, or a named function.")
    parallel_tool_calls: bool = True
    tool_prompt: str | None = option(None, "With tools, it follows the last message's text.")
    reasoning_effort: str | None = option(None, "For the template.")
    verbosity: str | None = option(None, "For the template.")
    documents: list[Any] | None = option(None, "For the template.")
    add_generation_prompt: bool | None = option(
        None, "False ends the prompt with the last message."
    )
    continue_final_message: bool | None = option(None, "The reply carries on the last message.")
    functions: list[Any] | None = option(None, "The older tools.")

    def variables(self) -> Json:
        """What it sets for the chat template."""
        if self.continue_final_message and self.add_generation_prompt:
            raise RequestError(
                "continue_final_message opens no new turn: leave out add_generation_prompt",
                "add_generation_prompt",
            )
        names = {"reasoning_effort", "verbosity", "documents", "add_generation_prompt", CONTINUE}
        given = self.model_dump(include=names, exclude_none=True)
        return given | ({"enable_thinking": False} if self.reasoning_effort == "none" else {})


class Body(WrittenParameters, ChatFields):
    messages: list[Message]


class _Choice(Choice):
    message: Message


class Reply(Envelope):
    choices: list[_Choice]


class _Delta(Shape):
    role: str | None = None
    content: str | None = None


class _StreamedChoice(Choice):
    delta: _Delta


class Chunk(Envelope):
    choices: list[_StreamedChoice]


class ChatCall(Call):
    _kind = ChatFields
    _prompt_key = "messages"
    _new_tokens = 2**31  # up to the context's edge
    _objects = ("chatcmpl", "chat.completion", "chat.completion.chunk")

    def __init__(self, body: Mapping[str, Any], model: ModelView) -> None:
        super().__init__(body, model)
        fields = self.fields
        request = self.request
        template = model.prompter.template
        self._tools = tools = ToolChoice.read(
            fields.tools, fields.tool_choice, fields.parallel_tool_calls
        )
        (chat,) = request.prompts
        assert isinstance(chat, Chat)
        if fields.tool_prompt and tools.callable:
            *earlier, last = chat.messages
            prompted = {
                **last,
                "content": followed_by(last["content"], f"---\n{fields.tool_prompt}"),
            }
            request = replace(request, prompts=(Chat((*earlier, prompted)),))
        variables = fields.variables() | (request.parameters.chat_template_kwargs or {})
        if tools.callable or (tools.offered and template.features(True).tools):
            variables["tools"] = tools.offered
        self._form = template.reply_format
        grammar = tools.grammar(request.parameters.constraint())
        if not grammar and tools.strict:
            self._form = replace(self._form, is_strict=True)
            grammar = tools.strict_grammar(self._form)
        markers = self._vocabulary.special_in(self._form.marks(calls=bool(tools.callable)))
        request = replace(request, grammar=grammar, markers=markers, stops_in_thoughts=False)
        self.request = request.overriding(chat_template_kwargs=variables)
        self._history = ascii(chat.messages) if tools.callable else ""
        self._parsers: dict[int, ReplyParser] = {}

    def _prompts(self, value: object) -> Prompts:
        messages = Chat.parse(value).messages  # templates know no "developer", the newer "system"
        return (
            Chat(
                tuple({**m, "role": "system"} if m["role"] == "developer" else m for m in messages)
            ),
        )

    def _reports(self) -> Json:
        if self.fields.top_logprobs and not self.fields.logprobs:
            raise RequestError("top_logprobs needs logprobs: set that to true", "top_logprobs")
        return {"top_n_tokens": self.fields.top_logprobs or 0} if self.fields.logprobs else {}

    def _whole(self, index: int, completion: Completion) -> Json:
        message: Json = {
            "content": None,
            **self.additions(index, completion.text, completion, completion.prompt_text),
            "refusal": None,
        }
        if "tool_calls" not in message:
            message["content"] = message["content"] or ""
        for call in message.get("tool_calls", ()):
            del call["index"]
        found = {
            "message": {"role": "assistant", **message},
            "logprobs": self.logprobs(completion.tokens),
        }
        return found | self._ending(index, completion)

    def _piece(self, delta: Delta, first: bool, generation: Generation) -> Json:
        prompt = generation.replies[delta.index].prompt.text
        message = {
            "content": "",
            **self.additions(delta.index, delta.text, delta.completion, prompt),
        }
        found = {
            "delta": {"role": "assistant", **message} if first else message,
            "logprobs": self.logprobs([delta.token] if delta.token else []),
        }
        return found | self._ending(delta.index, delta.completion)

    def _ending(self, index: int, completion: Completion | None) -> Json:
        called = (
            completion and completion.finish_reason == "stop" and self._parsers[index].parts.calls
        )
        return {"finish_reason": "tool_calls"} if called else {}

    def additions(self, index: int, text: str, ending: Completion | None, prompt: str) -> Json:
        """What a piece of text adds to a choice's message."""
        if index not in self._parsers:
            self._parsers[index] = ReplyParser(self._form, self._tools.callable, prompt)
        parser = self._parsers[index]
        parts = parser.parts
        sent_reasoning = len(parts.reasoning)
        sent_content = len(parts.content)
        sent_arguments = [len(call.arguments) for call in parts.calls]
        parser.add(text)
        if ending:
            parser.finish(is_cut=ending.finish_reason != "stop" or ending.stop is not None)
        calls: list[Json] = []
        for n, call in enumerate(parts.calls if self._tools.several else parts.calls[:1]):
            if n >= len(sent_arguments):
                # Nine characters, as Mistral's template insists, and the same if a job is rerun.
                identity = hashlib.sha256(f"{self._history} {index} {n}".encode()).hexdigest()[:9]
                calls.append(
                    {"index": n, "id": identity, "type": "function", "function": asdict(call)}
                )
            elif more := call.arguments[sent_arguments[n] :]:
                calls.append({"index": n, "function": {"arguments": more}})
        additions = {
            "reasoning_content": parts.reasoning[sent_reasoning:],
            "content": parts.content[sent_content:],
            "tool_calls": calls,
        }
        return {key: value for key, value in additions.items() if value}

    def logprobs(self, tokens: Sequence[Token]) -> Json | None:
        def entry(token: Token) -> Json:
            data = list(self._vocabulary.bytes_of(token.id))
            return {"token": token.text, "logprob": token.logprob, "bytes": data}

        if not self.fields.logprobs:
            return None
        shown = (token for token in tokens if not token.special)
        content = [entry(t) | {"top_logprobs": list(map(entry, t.alternatives))} for t in shown]
        return {"content": content, "refusal": None}
