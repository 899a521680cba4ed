"""One prompt on its way through the engine."""

import time
from collections.abc import Callable, Iterator
from collections.abc import Sequence as Tokens
from dataclasses import dataclass
from enum import Enum
from typing import Protocol, TypeVar

from causeway.base.errors import CausewayError, RequestError, first_line
from causeway.engine.processors import Processor
from causeway.runners.base import (
    BLOCK,
    NONE_ALLOWED,
    PENDING,
    Chunk,
    Query,
    SequenceParams,
    TokenOutput,
)
from causeway.runners.spans import chunk_end

T = TypeVar("T")

_SAMPLE_ONE = (Query(),)


def _failure(token: int) -> CausewayError:
    if token == NONE_ALLOWED:
        return RequestError("the request's constraints leave no token allowed: loosen them")
    return CausewayError(
        "the model's logits are not finite: check its weights, or try dtype='float32'"
    )


class Ending(Enum):
    END_TOKEN = "end_token"
    STOPPED = "stopped"  # by the listener
    LENGTH = "length"
    CANCELLED = "cancelled"
    ERROR = "error"


class Listener(Protocol):
    """Called on the engine's thread, so it must be quick."""

    def scored(self, output: TokenOutput) -> None:
        """Called with the score of each token of the prompt that was asked for."""

    def generated(self, output: TokenOutput, last: bool) -> bool:
        """Called for each new token. Return True to stop the sequence."""

    def ended(self, sequence: "Sequence") -> None:
        """Called once, last."""


class Guide(Protocol):
    """Keeps a sequence inside a grammar."""

    def allowed(self, forced: list[int]) -> list[bytes]:
        """Return a bitmask of allowed tokens before each forced token, and one after the last."""

    def forced(self) -> list[int]:
        """Return the tokens that the grammar forces next."""

    def consume(self, token: int) -> bool:
        """Advance past a token. Return True if that ends the reply."""


@dataclass
class StatePlan:
    """Where a running sequence's recurrent state comes from, and where it is copied."""

    restored: int | None  # the snapshot that it starts from
    committed: int  # how many tokens it will have taken in, once the scheduled steps have run
    points: list[int]  # positions in the prompt that get a snapshot
    snapshot: tuple[int, int] | None = None  # that the next chunk takes
    of_reply: bytes | None = None  # the digest of the last one that was taken during the reply


class Sequence:
    def __init__(
        self,
        prompt: list[int],
        params: SequenceParams,
        listener: Listener,
        guide: Guide | None = None,
        processors: Tokens[Processor] = (),
        group: object = None,
    ) -> None:
        self.group = group or object()  # the same for all the sequences of one request
        self.tokens = list(prompt)
        self.params = params
        self.listener = listener
        self.guide = guide
        self.prediction: list[int] = []  # what the caller expects the reply to be
        self.is_of_job = False  # so it may reuse a cached prefix to the very token
        self._guide_error: RequestError | None = None
        self.mask_seconds = 0.0  # that its grammar took for its last chunk
        self.masked_at = 0.0  # and when
        self.choose: Callable[[list[int], TokenOutput], TokenOutput] | None = (
            None  # overrules the sampler
        )
        self._processors = processors
        # Whether every position of its reply is sampled by the same query.
        self._is_plain = bool(params.max_new_tokens) and not guide and not processors
        self._longest = len(prompt) + params.max_new_tokens

        self.ending: Ending | None = None
        self.error: CausewayError | None = None
        self.submitted = time.perf_counter()
        self.started: float | None = None
        self.cached = 0  # tokens of the prompt that the prefix cache supplied

        # How many tokens must go through the model. A text that is only scored saves its last.
        self.needed = len(prompt) - (
            not (params.max_new_tokens or params.keep_logits or params.keep_hidden)
        )
        self.computed = 0  # tokens whose keys and values are in `blocks`
        # The first position whose logits are still wanted. They predict the token after it.
        self.unanswered = (params.score_from or len(prompt)) - 1
        self.slot = -1  # in the runner, while it is running
        self.is_open = False  # whether the runner has been told of that slot
        self.blocks: list[int] = []
        self.paged = range(0)  # the indices of those whose sliding layers it still needs
        self.published = 0  # blocks that have been offered to the prefix cache
        self.digests: list[bytes] = []  # of each full block's prefix
        self.state: StatePlan | None = None

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.params.prompt_length

    @property
    def draft_room(self) -> int:
        """The most draft tokens that can follow the newest token, within the reply's length."""
        return self._longest - len(self.tokens) - 1 if self.computed + 1 == len(self.tokens) else 0

    @property
    def can_speculate(self) -> bool:
        """Whether it is decoding, with no grammar that a guessed token would have to follow."""
        return self.draft_room > 0 and self.generated > 0 and self.is_open and not self.guide

    def least_end(self, start: int) -> int:
        """Return where the shortest chunk from `start` ends."""
        return chunk_end(self.params.spans, start, start + 1)

    def chunk(self, count: int, drafts: Tokens[int] = ()) -> Chunk:
        """Return a chunk of the next `count` tokens, followed by the draft tokens."""
        start = self.computed
        tokens = self.tokens
        blocks = tuple(self.blocks[start // BLOCK :])
        if start + 1 == len(tokens) and self._is_plain and not drafts:
            return Chunk(self.slot, start, (tokens[start],), blocks, _SAMPLE_ONE, 0, self.snapshot)
        end = start + count
        samples = end == len(tokens) and self.params.max_new_tokens > 0
        scored = range(max(start, self.unanswered), end - samples)
        # Where logits are kept, the last position has a query too, though no token follows it.
        queries = [Query(tokens[min(position + 1, len(tokens) - 1)]) for position in scored]
        if samples:
            masks = self._masks(list(drafts))
            queries += [self._query(drafts[:n], mask) for n, mask in enumerate(masks)]
        fed = (*tokens[start:end], *drafts)
        return Chunk(self.slot, start, fed, blocks, tuple(queries), len(drafts), self.snapshot)

    @property
    def snapshot(self) -> tuple[int, int] | None:
        return self.state.snapshot if self.state else None

    def computed_chunks(self, size: int) -> Iterator[Chunk]:
        """Yield chunks that compute again all that was computed, and ask for nothing."""
        for start in range(0, self.computed, size):
            tokens = tuple(self.tokens[start : min(start + size, self.computed)])
            yield Chunk(self.slot, start, tokens, tuple(self.blocks[start // BLOCK :]), ())

    def _masks(self, drafts: list[int]) -> list[bytes]:
        """Return a bitmask for each sampled position. A grammar that fails allows no token."""
        if not self.guide:
            return [b""] * (len(drafts) + 1)
        began = time.thread_time()
        masks = self._ask_guide(self.guide.allowed, drafts)
        self.mask_seconds, self.masked_at = time.thread_time() - began, time.perf_counter()
        return masks or [b"\0"] * (len(drafts) + 1)

    def forced(self) -> list[int]:
        return (self.guide and self._ask_guide(self.guide.forced)) or []

    def _ask_guide(self, method: Callable[..., T], *arguments: object) -> T | None:
        if self._guide_error is None:
            try:
                return method(*arguments)
            except BaseException as error:  # a panic in Rust is no Exception
                self._guide_error = RequestError(
                    f"the grammar could not be followed ({first_line(error)}): simplify it"
                )
        return None

    def can_run_ahead(self, in_flight: Chunk) -> bool:
        """Whether its next chunk can be written before the token that this one samples is known."""
        samples_one = in_flight.start + len(in_flight.tokens) == len(self.tokens)
        return samples_one and self._is_plain and self.choose is None

    @property
    def has_one_token_left(self) -> bool:
        return self.needed + 1 >= self._longest

    def pending_chunk(self) -> Chunk:
        start = len(self.tokens)
        blocks = tuple(self.blocks[start // BLOCK :])
        return Chunk(self.slot, start, (PENDING,), blocks, _SAMPLE_ONE, 0, self.snapshot)

    def _query(self, drafts: Tokens[int], allowed: bytes) -> Query:
        query = Query(allowed=allowed)
        for process in self._processors:
            query = process(self.tokens, drafts, query)
        return query

    def advance(self, chunk: Chunk, outputs: list[TokenOutput]) -> None:
        """Take in a chunk's answers, as far as its draft tokens were right."""
        if chunk.queries is _SAMPLE_ONE:
            self.computed = self.unanswered = chunk.start + 1
            return self._append(outputs[0])
        unasked = len(chunk.tokens) - len(outputs)
        self.computed = chunk.start + unasked
        for fed, query, output in zip(chunk.tokens[unasked:], chunk.queries, outputs, strict=True):
            if self.ending is not None or fed != self.tokens[self.computed]:
                return
            self.computed = self.unanswered = self.computed + 1
            if self.params.max_new_tokens and self.computed == len(self.tokens):
                self._append(output, is_forced=query.token is not None)
            elif output.token < 0:
                self.fail(_failure(output.token))
            else:
                self.listener.scored(output)
        if self.ending is None and self.unanswered >= self.needed:
            self.ending = Ending.LENGTH

    def _append(self, output: TokenOutput, is_forced: bool = False) -> None:
        if output.token < 0:
            return self.fail(self._guide_error or _failure(output.token))
        if self.choose:
            output = self.choose(self.tokens, output)
        params = self.params
        token = output.token
        completes_grammar = self.guide and self._ask_guide(self.guide.consume, token)
        if self._guide_error:
            return self.fail(self._guide_error)
        self.tokens.append(token)
        self.needed += 1
        is_cut_off = is_forced and self.needed >= self._longest
        if completes_grammar or (token in params.end_tokens and not is_cut_off):
            self.ending = Ending.END_TOKEN
        elif self.needed >= self._longest or (
            params.max_time is not None and time.perf_counter() - self.submitted > params.max_time
        ):
            self.ending = Ending.LENGTH
        if self.listener.generated(output, self.ending is not None):
            self.ending = Ending.STOPPED

    def fail(self, error: CausewayError) -> None:
        self.ending = Ending.ERROR
        self.error = error
