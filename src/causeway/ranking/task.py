"""What one candidate makes of one row: the reference's loss, and its own greedy reply."""

import math
from collections.abc import Sequence
from typing import Any

from causeway.jobs.references import Example, Examples
from causeway.jobs.rows import Row
from causeway.jobs.tasks import Record
from causeway.protocols.openai.chat import ChatCall
from causeway.service.exchange import Exchange
from causeway.service.parameters import Parameters
from causeway.service.request import Request
from causeway.service.results import Token
from causeway.service.service import Service

# A checkpoint's generation config may ask for penalties, which would change a greedy reply.
_GREEDY: dict[str, Any] = {"temperature": 0, "repetition_penalty": 1, "no_repeat_ngram_size": 0}


class EvalTask:
    columns: Sequence[str] = ("loss", "tokens", "reply", "tool_calls", "margin", "error")
    error_column = "error"

    def __init__(
        self, service: Service, examples: Examples, adapter: str | None, new_tokens: int
    ) -> None:
        """With no `new_tokens`, it generates nothing."""
        self.service = service
        self._examples = examples
        self._adapter = adapter
        self._new_tokens = new_tokens

    def run(self, row: Row, index: int) -> Exchange[Record]:
        example = self._examples.of(row)
        replies = filter(None, (example.reference, example.rejected))
        starts, texts = zip(*(example.tokens(self.service, one) for one in replies), strict=True)
        asked = Parameters(max_new_tokens=0, adapter_id=self._adapter)
        completions = yield Request(texts, asked, score_from=starts)
        scored = [one.raise_error().prompt_tokens for one in completions]
        scored = [[token for token in tokens if token.logprob is not None] for tokens in scored]
        loss, *others = (-math.fsum(token.logprob or 0 for token in tokens) for tokens in scored)
        record: Record = {"loss": loss, "tokens": len(scored[0])}
        if others:
            record["margin"] = others[0] - loss
        if not (self._new_tokens and example.prompt):
            return record
        if self._is_greedy_reply(example, texts[0][: starts[0]], scored[0]):
            return record | {"reply": example.text, "tool_calls": example.calls}
        return record | (yield from self._reply(example))

    def _is_greedy_reply(
        self, example: Example, before: Sequence[int], scored: list[Token]
    ) -> bool:
        """Whether the scores show that generating would give the reference, up to its end token."""
        ends = self.service.defaults.end_tokens
        length = next((n for n, token in enumerate(scored, 1) if token.id in ends), 0)
        if not 0 < length <= self._new_tokens or any(t.rank != 1 for t in scored[:length]):
            return False
        is_one_turn = isinstance(example.reference, str) or len(example.reference) == 1
        return is_one_turn and list(before) == example.prompt_tokens(self.service)

    def _reply(self, example: Example) -> Exchange[Record]:
        asked: dict[str, Any] = _GREEDY | {
            "max_new_tokens": self._new_tokens,
            "adapter_id": self._adapter,
        }
        if isinstance(example.prompt, str):
            (completion,) = yield Request([example.prompt], Parameters(**asked))
            return {"reply": completion.raise_error().text, "tool_calls": []}
        variables = dict(example.variables)
        body = {"messages": example.prompt, "tools": variables.pop("tools", None)}
        body |= asked | {"model": asked.pop("adapter_id"), "chat_template_kwargs": variables}
        message = (yield from ChatCall(body, self.service).exchange())["choices"][0]["message"]
        calls = [call["function"] for call in message.get("tool_calls", ())]
        return {"reply": message["content"] or "", "tool_calls": calls}

    def failure(self, row: Row, index: int, message: str) -> Record:
        return {"error": f"line {row.line}: {message}"}
