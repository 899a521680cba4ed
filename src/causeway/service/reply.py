"""Turning one sequence's tokens into text, as the engine makes them."""

import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from causeway.engine.rules import Rules
from causeway.engine.sequence import Ending, Sequence
from causeway.runners.base import Pick
from causeway.service.results import Completion, Delta, FinishReason, Token
from causeway.text.detokenizer import Detokenizer
from causeway.text.prompts import Encoded
from causeway.text.stops import Cutter
from causeway.text.vocabulary import Vocabulary

_REASONS: dict[Ending | None, FinishReason] = {
    Ending.END_TOKEN: "stop",
    Ending.STOPPED: "stop",
    Ending.LENGTH: "length",
    Ending.CANCELLED: "cancelled",
    Ending.ERROR: "error",
}


class Reply:
    """A sequence's listener. Stop strings are found here, so the engine makes no token past one."""

    def __init__(
        self,
        index: int,
        prompt: Encoded,
        rules: Rules,
        full_text: bool,
        cutter: Cutter,
        vocabulary: Vocabulary,
        detokenizer: Detokenizer,
        deliver: Callable[[Delta], None],
    ) -> None:
        self._index = index
        self.prompt = prompt
        self._rules = rules
        self._full_text = full_text
        self._vocabulary = vocabulary
        self._deliver = deliver
        self._detokenizer = detokenizer
        self._cutter = cutter
        self._pieces: list[str] = []
        self._tokens: list[Token] = []
        self._delivered = 0  # a token known to be the last waits, to go out with the completion
        self._first_token_time: float | None = None
        self._logits: NDArray[np.float32] | None = None
        self._scored = 0
        self.prompt_tokens = [self._token(prompt.tokens[0])] if rules.score_from == 1 else []

    def scored(self, pick: Pick) -> None:
        length = len(self.prompt.tokens)
        if pick.logits is not None:
            if self._logits is None:
                self._logits = np.empty((length, len(pick.logits)), np.float32)
            self._logits[self._scored] = pick.logits
        self._scored += 1
        if (self._rules.score_from or 0) + self._scored <= length:  # the last row predicts nothing
            self.prompt_tokens.append(self._token(pick.token, pick))

    def generated(self, pick: Pick, last: bool) -> bool:
        self._first_token_time = self._first_token_time or time.perf_counter()
        token = self._token(pick.token, None if self._rules.alternatives is None else pick)
        self._tokens.append(token)
        if token.special and token.text in self._cutter.stops:
            self._cutter.stop = token.text
        if token.id in self._rules.end_tokens or self._cutter.stop:
            self._pieces.append("")
            return self._cutter.stop is not None
        self._pieces.append(self._cutter.add(self._detokenizer.add(token.id)))
        if self._cutter.stop is None and not last:
            self._deliver(Delta(self._index, self._pieces[-1], token))
            self._delivered = len(self._tokens)
        return self._cutter.stop is not None

    def ended(self, sequence: Sequence) -> None:
        now, cutter = time.perf_counter(), self._cutter
        tail = "" if cutter.stop else cutter.add(self._detokenizer.flush())
        self._pieces.append(tail + cutter.flush())
        opening = self.prompt.text + cutter.stripped if self._full_text else ""
        completion = Completion(
            text=opening + "".join(self._pieces),
            finish_reason=_REASONS[sequence.ending],
            tokens=self._tokens,
            prompt_length=sequence.prompt_length,
            seed=self._rules.seed,
            seconds=now - sequence.submitted,
            error=sequence.error,
            stop=cutter.stop,
            text_start=len(opening),
            prompt_ids=self.prompt.tokens,
            cached_length=sequence.cached,
            queued_seconds=(sequence.started or now) - sequence.submitted,
            first_token_seconds=(self._first_token_time or now) - sequence.submitted,
            prompt_tokens=self.prompt_tokens,
            logits=self._logits,
        )
        last = self._tokens[-1] if self._delivered < len(self._tokens) else None
        self._deliver(
            Delta(self._index, "".join(self._pieces[self._delivered :]), last, completion)
        )
        del self._deliver  # closes a cycle, which would keep the logits until the next collection

    def _token(self, token: int, pick: Pick | None = None) -> Token:
        text_of, special = self._vocabulary.text_of, self._vocabulary.special
        if pick is None:
            return Token(token, text_of(token), special=token in special)
        alternatives = tuple(
            Token(other, text_of(other), logprob, rank, special=other in special)
            for rank, (other, logprob) in enumerate(pick.alternatives, 1)
        )
        return Token(token, text_of(token), pick.logprob, pick.rank, alternatives, token in special)
