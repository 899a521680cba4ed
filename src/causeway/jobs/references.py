"""A row of a test set: a prompt and its known reply, in the shapes that trainers read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from causeway.base.errors import RequestError
from causeway.base.prefixes import shared_length
from causeway.handlers.base import Deployment
from causeway.jobs.examples import (
    INSTRUCTION,
    INSTRUCTION_INPUTS,
    conversation_or_text,
    instruction_prompt,
    structured,
    without_reference,
)
from causeway.jobs.grading import ANSWER_COLUMNS
from causeway.jobs.payloads import Payloads
from causeway.jobs.rows import Row, as_text, find_column
from causeway.jobs.tasks import HandlerTask
from causeway.service.view import ModelView
from causeway.text.prompts import Chat, images_of

PROMPT_COLUMNS = ("conversations", "chosen")  # beside those of any job
TRAINING_COLUMNS = ("completion", "chosen", "output", "response")  # that hold a reference
REFERENCE_COLUMNS = (*TRAINING_COLUMNS, *ANSWER_COLUMNS)
_SHAREGPT = {"human": "user", "gpt": "assistant", "observation": "tool"}

Turns = list[dict[str, Any]]


@dataclass(frozen=True)
class Example:
    """All three are texts, or all are messages. A text with no prompt is scored whole."""

    prompt: str | Turns
    reference: str | Turns
    rejected: str | Turns | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # for the chat template

    @property
    def text(self) -> str:
        """The reference's own words."""
        if isinstance(self.reference, str):
            return self.reference
        return str(Chat.parse(self.reference).messages[-1]["content"])

    @property
    def calls(self) -> list[Mapping[str, Any]]:
        last = {} if isinstance(self.reference, str) else Chat.parse(self.reference).messages[-1]
        return [call["function"] for call in last.get("tool_calls", ())]

    def prompt_tokens(self, model: ModelView) -> list[int]:
        if isinstance(self.prompt, str):
            return model.prompter.vocabulary.encode(self.prompt) if self.prompt else []
        return model.prompter.tokenize(Chat.parse(self.prompt), self.variables)[1]

    def tokens(self, model: ModelView, reply: str | Turns) -> tuple[int, tuple[int, ...]]:
        """Tokenise the prompt with a reply, as TRL does. Also return where the reply begins."""
        prompter, prompt = model.prompter, self.prompt
        if isinstance(prompt, str) and isinstance(reply, str):
            end = prompter.vocabulary.eos
            ending = "" if end is None else prompter.vocabulary.text_of(end)
            whole = prompter.vocabulary.encode(prompt + reply.removesuffix(ending) + ending)
        else:
            chat = Chat.parse([*prompt, *reply])
            if images_of(chat):
                raise RequestError("a row with images cannot be scored: leave it out")
            whole = prompter.tokenize(chat, self.variables | {"add_generation_prompt": False})[1]
        # The two part early if a token spans the seam, or if the template opens a thought.
        return max(1, shared_length(self.prompt_tokens(model), whole)), tuple(whole)


@dataclass(frozen=True)
class Examples:
    payloads: Payloads  # its `reserved` column holds the references, if they are not in the chat

    def of(self, row: Row) -> Example:
        column = self.payloads.reserved
        reference = self._cell(row, column)
        rejected = self._cell(row, find_column(row.fields, ["rejected"]))
        prompt, is_table = self._prompt(row)
        variables = self._variables(row)
        if column and reference in (None, ""):
            raise RequestError(f"this row has no {column!r}")
        if not column:  # it is the end of the prompt
            reference = prompt
            prompt = without_reference(prompt) if isinstance(prompt, list) else ""
        elif not prompt and rejected:  # it is what the two have in common
            prompt = _common_start(reference, rejected)
            reference, rejected = reference[len(prompt) :], rejected[len(prompt) :]
        replies = [reference, *filter(None, [rejected])]
        is_chat = (is_table and self.payloads.chat) or isinstance(reference, list)
        if isinstance(prompt, str) and prompt and is_chat:
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, list):
            replies = [_reply_turns(one, prompt) for one in replies]
        elif is_table and prompt and not prompt[-1].isspace():
            replies = [one if one[0].isspace() else f" {one}" for one in replies]
        return Example(prompt, replies[0], replies[1] if rejected else None, variables)

    def _cell(self, row: Row, column: str | None) -> Any:
        value = row.value(column or "")
        if not isinstance(value, str | list):
            return as_text(value)
        is_padded = self.payloads.source.kind == "parquet"
        value = conversation_or_text(value, column or "", is_padded)
        if isinstance(value, str) and column == find_column(row.fields, ["conversations"]):
            value = structured(value, column or "", is_padded)
        if isinstance(value, list) and not all(isinstance(turn, dict) for turn in value):
            return as_text(value)
        return list(map(_from_sharegpt, value)) if isinstance(value, list) else value

    def _prompt(self, row: Row) -> tuple[Any, bool]:
        """Also say whether it came from a table, which does not say how it was trained."""
        payloads, source = self.payloads, self.payloads.source
        if payloads.template:
            return payloads.template.fill(row), True
        free = [name for name in row.fields if name != payloads.reserved]
        instruction = None if source.is_column_given else find_column(free, [INSTRUCTION])
        if instruction:
            inputs = [found for name in INSTRUCTION_INPUTS if (found := find_column(free, [name]))]
            return instruction_prompt(row, instruction, inputs), True
        is_trl = find_column([payloads.reserved or ""], ["completion", "chosen"]) is not None
        prompt = "" if source.column == payloads.reserved else self._cell(row, source.column)
        if not prompt and not find_column(row.fields, ["rejected"]):
            raise RequestError(f"this row has no {source.column!r}")
        if isinstance(prompt, list) and (system := as_text(row.value("system"))):
            prompt = [{"role": "system", "content": system}, *prompt]
        return prompt, not is_trl

    def _variables(self, row: Row) -> dict[str, Any]:
        is_padded = self.payloads.source.kind == "parquet"
        found = {
            name: structured(row.value(name), name, is_padded) for name in ("tools", "documents")
        }
        own = row.value("chat_template_kwargs")
        return {k: v for k, v in found.items() if v} | (own if isinstance(own, dict) else {})


def _from_sharegpt(turn: dict[str, Any]) -> dict[str, Any]:
    if "from" not in turn:
        return turn
    return {"role": _SHAREGPT.get(str(turn["from"]), turn["from"]), "content": turn.get("value")}


def _common_start(chosen: Any, rejected: Any) -> Any:
    pairs = enumerate(zip(chosen, rejected, strict=False))
    start = chosen[: next((n for n, (a, b) in pairs if a != b), 0)]
    return start.rpartition(" ")[0] if isinstance(start, str) else start


def _reply_turns(reply: Any, prompt: Turns) -> Turns:
    if isinstance(reply, str):
        return [{"role": "assistant", "content": reply}]
    turns: Turns = reply[len(prompt) :] if reply[: len(prompt)] == prompt else reply
    if not (prompt and turns):
        raise RequestError("this row has no assistant's reply after a prompt")
    return turns


class ReferenceTask(HandlerTask):
    """Scores each row's reference after its prompt."""

    def __init__(self, deployment: Deployment, payloads: Payloads, without: Sequence[str]) -> None:
        super().__init__(deployment, payloads, without)
        self._examples = Examples(replace(payloads, chat=self.service.prompter.template.exists))

    def payload_of(self, row: Row, index: int) -> dict[str, Any]:
        example = self._examples.of(row)
        start, tokens = example.tokens(self.service, example.reference)
        parts = {"inputs": list(tokens[start:]), "context": list(tokens[:start])}
        return parts | {"parameters": dict(self._payloads.parameters)}
