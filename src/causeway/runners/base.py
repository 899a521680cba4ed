"""What the engine asks of a runner, and what it gets back.

A sequence is given a slot once, with its parameters. After that a step carries only what is new.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from causeway.base.sampling import Sampling, random_key
from causeway.checkpoint.adapter import Adapter
from causeway.runners.spans import Span

BLOCK = 32  # tokens in a block of the KV cache

# An output's token is one of these when no token could be chosen.
NOT_FINITE = -1
NONE_ALLOWED = -2
# In a chunk, this stands for the token that the slot's last step samples, which is not known yet.
PENDING = -3


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


def blocks_spanned(window: int) -> int:
    """Return the most blocks that a sliding window and the token after it can lie in."""
    return blocks_for(window) + 1


@dataclass(frozen=True, slots=True)
class SequenceParams:
    """All that is fixed about a sequence: how its tokens are drawn, and when it ends."""

    prompt_length: int
    max_new_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    sample: int = 0  # which of a prompt's samples this is
    end_tokens: frozenset[int] = frozenset()
    max_time: float | None = None
    alternatives: int | None = None  # likeliest tokens to report; None computes no scores
    score_from: int | None = None  # the first token of the prompt that is scored; at least 1
    keep_logits: bool = False
    adapter: int = 0
    cache_salt: str = ""  # only sequences with the same salt share cached blocks
    keep_hidden: bool = False  # the last hidden state, after the final norm
    is_long: bool = False  # it has outgrown `Capacity.short_length`
    spans: tuple[Span, ...] = ()  # the prompt's images, in order

    @property
    def rope_shift(self) -> int:
        """What is added to a token's index after the last image, to give its RoPE position."""
        return sum(span.shift for span in self.spans)

    @property
    def needs_logits(self) -> bool:
        return bool(self.keep_logits or self.max_new_tokens or not self.keep_hidden)

    @property
    def namespace(self) -> bytes:
        """All that changes the keys and values of the same tokens, or forbids sharing them."""
        return ascii((self.adapter, self.is_long, self.cache_salt)).encode()

    def key(self, length: int) -> tuple[int, int]:
        """Return the randomness that draws the token after the first `length` tokens."""
        if self.sampling.temperature == 0 or length < self.prompt_length:
            return 0, 0
        return random_key(self.seed, self.sample, length - self.prompt_length)


class Query(NamedTuple):
    """What is wanted of one position's logits: a token sampled, or a given `token` scored."""

    token: int | None = None
    # Tokens, and what is added to their logits before any penalty. Minus infinity bans a token.
    biases: tuple[tuple[int, float], ...] = ()
    allowed: bytes = b""  # if not empty, a bit for each token that may be, lowest first


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence. They replace whatever its slot had from `start` on."""

    slot: int
    start: int  # the position of the first
    tokens: tuple[int, ...]
    blocks: tuple[int, ...]  # the sequence's KV blocks, from the one that holds `start`
    queries: tuple[Query, ...]  # one for each of the last len(queries) tokens
    drafts: int = 0  # how many of the text's last tokens may be taken back
    # A position, and the snapshot that gets the recurrent state as it is before that position.
    snapshot: tuple[int, int] | None = None

    def asked(self) -> Iterator[tuple[int, Query]]:
        """Yield each query with the length of the text whose next token it asks about."""
        return enumerate(self.queries, self.start + len(self.tokens) - len(self.queries) + 1)


class TokenOutput(NamedTuple):
    """A query's answer. Scores are of the model's own distribution, before penalty or filter."""

    token: int
    logprob: float = 0.0
    rank: int = 0  # 1 for the likeliest
    alternatives: Sequence[tuple[int, float]] = ()
    logits: NDArray[np.float32] | None = None
    hidden: NDArray[np.float32] | None = None


@dataclass(frozen=True)
class Capacity:
    vocabulary: int  # rows of the embedding table, which the tokenizer need not fill
    context: int
    blocks: int
    step_tokens: int = 512  # the token budget of a step
    shared_step_tokens: int = 2**31  # a lower one, while several sequences wait on each other
    sequences: int = 64  # slots
    # Rows that take as long to compute as a step's fixed cost. 0 turns speculation off.
    step_overhead_rows: float = 0
    speculating_sequences: int = 32  # with more running, draft tokens do not pay
    overlaps: bool = False  # takes a step with PENDING tokens while the one before it runs
    # A sequence that outgrows this length is computed again, as RoPE's frequencies change for it.
    short_length: int | None = None
    pages_long: bool = True  # otherwise such a sequence's prompt comes whole, and shares no prefix
    width: int = 8192  # of a hidden state
    has_head: bool = True  # without one, a model gives hidden states and nothing else
    reuses_prefixes: bool = True
    takes_images: bool = True
    has_state: bool = False  # recurrent layers, so a prefix is reused only from a snapshot
    snapshots: int = 0  # of that state, which the runner has room for
    # Sliding layers have a cache of their own, of fewer pages than there are blocks. 0 for none.
    window_pages: int = 0
    window: int = 0  # the longest of those layers'
    most_drafts: int = 2**31  # that a sequence can take back
    idle_blocks: int | None = None  # that the prefix cache keeps while unused; None for any number


class Step(Protocol):
    def collect(self) -> list[TokenOutput]:
        """Wait for the answers to the step's queries, in order."""


@dataclass(frozen=True)
class FinishedStep:
    """A step of a runner that works on the caller's thread."""

    outputs: list[TokenOutput]

    def collect(self) -> list[TokenOutput]:
        return self.outputs


@dataclass(frozen=True)
class Draft:
    """A faster model that guesses a runner's tokens. It uses the same slots and block numbers."""

    runner: Callable[[], "Runner | None"]  # None until it is loaded, which a first call begins
    relative_cost: float  # of its step against the model's, until that is measured
    shares_cache: bool  # it reads the model's own keys and values, so it needs no prefill


@dataclass(frozen=True)
class LoadedWeights:
    """Weights that are on a device. A later load of the same base and precision can take them."""

    runner: str
    device: str
    size: int  # in bytes
    weights: Any  # in the runner's own form


class Runner(Protocol):
    capacity: Capacity
    description: str
    draft: Draft | None
    loaded_weights: LoadedWeights | None

    def open(
        self, slot: int, params: SequenceParams, tokens: Sequence[int], blocks: Sequence[int]
    ) -> None:
        """Give a slot to a sequence whose first `tokens` are in `blocks` already."""

    def restore(self, slot: int, snapshot: int, length: int) -> None:
        """Copy into a slot the recurrent state that followed its first `length` tokens."""

    def close(self, slot: int) -> None:
        """Free whatever a slot holds."""

    def attach(self, blocks: Sequence[int], pages: Sequence[int]) -> None:
        """Keep these blocks' sliding layers in these pages, if it has `window_pages`."""

    def prepare_adapter(self, number: int, adapter: Adapter) -> Callable[[], None]:
        """Read an adapter, on any thread. Return what puts it in, to be called between steps."""

    def remove_adapter(self, number: int) -> None:
        """Free an adapter that no sequence uses. Call this between steps."""

    def release(self) -> None:
        """Free the weights and the cache for good, whoever still refers to this runner."""

    def launch(self, chunks: Sequence[Chunk]) -> Step:
        """Start to run the chunks and to store their keys and values.

        A chunk may read blocks that an earlier chunk of the same step fills. Launching a chunk
        again has the same effect as launching it once, unless the model has a recurrent state.
        That only moves forward, and starts afresh with a chunk at position 0.
        """


@runtime_checkable
class CopiesBlocks(Protocol):
    """A runner on which copying a block costs far less than computing one of its tokens."""

    def copy_block(self, source: int, target: int) -> None: ...


@runtime_checkable
class Restartable(Protocol):
    """A runner that can be loaded again after it has died. Its cache is then empty."""

    @property
    def has_ended(self) -> bool: ...

    def start(self) -> None: ...
