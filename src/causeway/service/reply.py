"""Turning one sequence's tokens into text, as the engine makes them."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from causeway.base.errors import CausewayError, first_line
from causeway.engine.sequence import Ending, Sequence
from causeway.runners.base import SequenceParams, TokenOutput
from causeway.service.results import Completion, Delta, FinishReason, Token
from causeway.text.detokenizer import Detokenizer
from causeway.text.prompts import Encoded
from causeway.text.stops import StopChecker
from causeway.text.vocabulary import Vocabulary

_REASONS: dict[Ending | None, FinishReason] = {
    Ending.END_TOKEN: "stop",
    Ending.STOPPED: "stop",
    Ending.LENGTH: "length",
    Ending.CANCELLED: "cancelled",
    Ending.ERROR: "error",
}


def _discard(delta: Delta) -> None:
    pass


class TokenTable(dict[int, Token]):
    """Each id's unscored `Token`, made once."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def __missing__(self, token: int) -> Token:
        special = token in self._vocabulary.special
        self[token] = Token(token, self._vocabulary.text_of(token), special=special)
        return self[token]

    def scored(self, output: TokenOutput) -> Token:
        alternatives = tuple(
            Token(other, self[other].text, logprob, rank, special=self[other].special)
            for rank, (other, logprob) in enumerate(output.alternatives, 1)
        )
        plain = self[output.token]
        return Token(plain.id, plain.text, output.logprob, output.rank, alternatives, plain.special)


class Reply:
    """A sequence's listener. Stop strings are found here, so the engine makes no token past one."""

    def __init__(
        self,
        index: int,
        prompt: Encoded,
        params: SequenceParams,
        full_text: bool,
        checker: StopChecker,
        table: TokenTable,
        detokenizer: Detokenizer,
    ) -> None:
        self._index = index
        self.prompt = prompt
        self._params = params
        self._full_text = full_text
        self._table = table
        self.sink: Callable[[Delta], Any] = _discard
        self.streaming = False
        self.adapter: object = None  # held until the end, which keeps its weights in the engine
        self._detokenizer = detokenizer
        self._checker = checker
        self._pieces: list[str] = []
        self._tokens: list[Token] = []
        self._delivered = 0  # a token known to be the last waits, to go out with the completion
        self._first_token_time: float | None = None
        self._logits: NDArray[np.float32] | None = None
        self._hidden: NDArray[np.float32] | None = None
        self._scored = 0
        is_all_scored = params.score_from == prompt.private + 1
        self.prompt_tokens = [table[prompt.tokens[prompt.private]]] if is_all_scored else []

    def scored(self, output: TokenOutput) -> None:
        length = len(self.prompt.tokens)
        if output.logits is not None:
            self._logits = self._with_row(self._logits, output.logits)
        if output.hidden is not None:
            self._hidden = self._with_row(self._hidden, output.hidden)
        self._scored += 1
        is_last = (self._params.score_from or 0) + self._scored > length  # it predicts nothing
        if self._params.needs_logits and not is_last:
            self.prompt_tokens.append(self._table.scored(output))

    def _with_row(
        self, rows: NDArray[np.float32] | None, row: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        if rows is None:
            count = len(self.prompt.tokens) + 1 - (self._params.score_from or 1)
            rows = np.empty((count, len(row)), np.float32)
        rows[self._scored] = row
        return rows

    def generated(self, output: TokenOutput, last: bool) -> bool:
        params = self._params
        checker = self._checker
        if self._first_token_time is None:
            self._first_token_time = time.perf_counter()
        token = (
            self._table[output.token] if params.alternatives is None else self._table.scored(output)
        )
        self._tokens.append(token)
        if token.special and token.text in checker.stops:
            checker.stop = token.text
        if token.id in params.end_tokens or checker.stop:
            self._pieces.append("")
            return checker.stop is not None
        self._pieces.append(checker.add(self._detokenizer.add(token.id)))
        if self.streaming and checker.stop is None and not last:
            self.sink(Delta(self._index, self._pieces[-1], token))
            self._delivered = len(self._tokens)
        return checker.stop is not None

    def ended(self, sequence: Sequence) -> None:
        """Send the completion. The caller waits for one, so it is sent even after a fault."""
        try:
            last = self._last_delta(sequence)
        except BaseException as error:
            reason = f"the reply could not be put together: {first_line(error)}"
            params = self._params
            failed = Completion("", "error", [], params.prompt_length, params.seed, 0.0, reason)
            last = Delta(self._index, "", None, failed)
        self.sink(last)
        self.sink = _discard  # breaks a cycle, which would keep the logits until a collection
        self.adapter = None

    def _last_delta(self, sequence: Sequence) -> Delta:
        now = time.perf_counter()
        checker = self._checker
        tail = "" if checker.stop else checker.add(self._detokenizer.flush())
        self._pieces.append(tail + checker.flush())
        opening = self.prompt.echo + checker.stripped if self._full_text else ""
        completion = Completion(
            text=opening + "".join(self._pieces),
            finish_reason=_REASONS[sequence.ending],
            tokens=self._tokens,
            prompt_length=self._params.prompt_length,
            seed=self._params.seed,
            seconds=now - sequence.submitted,
            error=str(sequence.error) if sequence.error else None,
            error_type=type(sequence.error or CausewayError()),
            stop=checker.stop,
            text_start=len(opening),
            prompt=self.prompt,
            trimmed_tokens=self.prompt.trimmed,
            prompt_ids=self.prompt.tokens,
            cached_length=sequence.cached,
            queued_seconds=(sequence.started or now) - sequence.submitted,
            first_token_seconds=(self._first_token_time or now) - sequence.submitted,
            prompt_tokens=self.prompt_tokens,
            logits=self._logits,
            hidden=self._hidden,
        )
        last = self._tokens[-1] if self._delivered < len(self._tokens) else None
        text = "".join(self._pieces[self._delivered :])
        return Delta(self._index, text, last, completion)
