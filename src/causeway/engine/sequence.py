"""One prompt on its way through the engine."""

import time
from collections.abc import Callable
from enum import Enum
from typing import Any, Protocol, cast

from causeway.engine.rules import Rules
from causeway.engine.speculation import Lookup
from causeway.runners.base import NONE_ALLOWED, NOT_FINITE, Chunk, Draw, Pick, Query

NO_TOKEN_ALLOWED = "the request's constraints leave no token allowed: loosen them"
_FAILURES = {
    NOT_FINITE: "the model's logits are not finite: check its weights, or try dtype='float32'",
    NONE_ALLOWED: NO_TOKEN_ALLOWED,
}


class Ending(Enum):
    END_TOKEN = "end_token"
    STOPPED = "stopped"  # by the listener
    LENGTH = "length"
    CANCELLED = "cancelled"
    ERROR = "error"


class Listener(Protocol):
    """Hears of a sequence on the engine's thread, so it must be quick."""

    def scored(self, pick: Pick) -> None:
        """The model's view of the prompt's next token."""

    def generated(self, pick: Pick, last: bool) -> bool:
        """A new token, perhaps known to be the `last`. True makes it so."""

    def ended(self, sequence: "Sequence") -> None:
        """Called once, last."""


class Guide(Protocol):
    """Keeps a sequence inside a grammar."""

    def allowed(self, forced: list[int]) -> list[bytes]:
        """A bit for each token that may come: before each forced token, and after them all."""

    def forced(self) -> list[int]:
        """The tokens that are sure to come next."""

    def consume(self, token: int) -> bool:
        """True if that ends the reply."""


class Sequence:
    def __init__(
        self, prompt: list[int], rules: Rules, listener: Listener, guide: Guide | None = None
    ) -> None:
        self.guide = guide
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.rules = rules
        self.listener = listener
        self.ending: Ending | None = None
        self.error: str | None = None
        self.submitted = time.perf_counter()
        self.started: float | None = None
        self.cached = 0  # tokens of the prompt that the prefix cache supplied
        self.computed = 0  # tokens whose keys and values are in `blocks`
        self.blocks: list[int] = []
        self.published = 0  # blocks that others have been offered
        self.digests: list[bytes] = []  # of each full block's prefix
        self.memo: dict[str, Any] | None = None  # once it has outgrown the paged cache
        # The first position whose logits are still wanted. They predict the token after it.
        self.unanswered = (rules.score_from or len(prompt)) - 1
        self.choose: Callable[[list[int], Pick], Pick] | None = None  # overrules each draw
        self._lookup: Lookup | None = None
        self._idle_tail = 0 if rules.max_new_tokens or rules.keep_logits else 1

    @property
    def needed(self) -> int:
        """How many tokens must go through the model. A text that is only scored saves its last."""
        return len(self.tokens) - self._idle_tail

    def guess(self, most: int, least_chance: float) -> list[int]:
        """What probably follows the newest token. A reply's last token is never worth a row."""
        made = len(self.tokens) - self.prompt_length
        most = min(most, self.rules.max_new_tokens - made - 1)
        if most < 1 or self.computed + 1 < len(self.tokens) or self.memo is not None:
            return []
        if self.guide:
            return self.guide.forced()[:most]
        if not made or least_chance > 1:
            return []
        self._lookup = self._lookup or Lookup(self.tokens)
        return self._lookup.guess(most, least_chance)

    def chunk(self, count: int, guesses: list[int]) -> Chunk:
        start, end, tokens = self.computed, self.computed + count, self.tokens
        queries = [self._query(at, tokens) for at in range(max(start, self.unanswered), end)]
        queries += [self._query(end + n, tokens + guesses[: n + 1]) for n in range(len(guesses))]
        if self.guide and queries and queries[-1].draw:
            for n, mask in enumerate(self.guide.allowed(guesses), -len(guesses) - 1):
                queries[n] = queries[n]._replace(
                    draw=cast(Draw, queries[n].draw)._replace(allowed=mask)
                )
        fed, adapter = tokens[start:end] + guesses, self.rules.adapter
        return Chunk(fed, start, self.blocks, queries, adapter, tokens, self.memo)

    def _query(self, position: int, tokens: list[int]) -> Query:
        rules = self.rules
        if position + 1 < len(tokens) or not rules.max_new_tokens:
            token = tokens[min(position + 1, len(tokens) - 1)]
            return Query(None, token, rules.alternatives or 0, rules.keep_logits)
        return Query(
            rules.draw(tokens, self.prompt_length), 0, rules.alternatives, rules.keep_logits
        )

    def advance(self, chunk: Chunk, picks: list[Pick]) -> None:
        unasked = len(chunk.tokens) - len(picks)
        self.computed += unasked
        for fed, query, pick in zip(chunk.tokens[unasked:], chunk.queries, picks, strict=True):
            if self.ending is not None or fed != self.tokens[self.computed]:
                return  # what is left rests on a wrong guess
            self.computed = self.unanswered = self.computed + 1
            if pick.token < 0:
                return self.fail(_FAILURES[pick.token])
            if query.draw is None:
                self.listener.scored(pick)
            else:
                self._append(self.choose(self.tokens, pick) if self.choose else pick)
        if self.ending is None and self.unanswered >= self.needed:
            self.ending = Ending.LENGTH

    def _append(self, pick: Pick) -> None:
        rules = self.rules
        self.tokens.append(pick.token)
        if self._lookup:
            self._lookup.observe()
        if (self.guide and self.guide.consume(pick.token)) or pick.token in rules.end_tokens:
            self.ending = Ending.END_TOKEN
        elif len(self.tokens) - self.prompt_length >= rules.max_new_tokens or (
            rules.max_time is not None and time.perf_counter() - self.submitted > rules.max_time
        ):
            self.ending = Ending.LENGTH
        if self.listener.generated(pick, self.ending is not None):
            self.ending = Ending.STOPPED

    def fail(self, error: str) -> None:
        self.ending, self.error = Ending.ERROR, error
