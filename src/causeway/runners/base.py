"""What the engine asks of a runner, and what it gets back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

BLOCK = 32  # tokens in a block of the KV cache

# A pick's token is one of these when no token could be chosen.
NOT_FINITE, NONE_ALLOWED = -1, -2


@dataclass(frozen=True, slots=True)
class Sampling:
    """transformers' options of the same names. The defaults change nothing."""

    repetition_penalty: float = 1.0
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0


class Draw(NamedTuple):
    """All that the choice of one token depends on, beside the logits."""

    sampling: Sampling
    uniform: float  # in [0, 1)
    repeated: Sequence[int] = ()  # the tokens that repetition_penalty applies to
    biases: Sequence[tuple[int, float]] = ()  # added after that; minus infinity forbids
    allowed: bytes = b""  # if not empty, a bit for each token that may be drawn, lowest first


class Query(NamedTuple):
    """What is wanted of one position's logits: a token drawn, or a given `token` scored."""

    draw: Draw | None
    token: int = 0
    alternatives: int | None = None  # how many of the likeliest to report; None for no scores
    keep_logits: bool = False


class Pick(NamedTuple):
    """A query's answer. Scores are of the model's own distribution, before penalty or filter."""

    token: int
    logprob: float = 0.0
    rank: int = 0  # 1 for the likeliest
    alternatives: Sequence[tuple[int, float]] = ()
    logits: NDArray[np.float32] | None = None


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: list[int]
    start: int  # the position of the first
    blocks: list[int]  # where the sequence's keys and values live, from position 0
    queries: list[Query]  # one for each of the last len(queries) tokens
    adapter: int = 0
    history: Sequence[int] = ()  # the sequence's tokens, from position 0
    memo: dict[str, Any] | None = None  # past `paged_length`: the runner's own cache for it


@dataclass(frozen=True)
class Capacity:
    vocabulary: int  # rows of the embedding table, which the tokenizer need not fill
    context: int
    blocks: int
    step_tokens: int = 512
    sequences: int = 64
    free_rows: float = 0  # rows that cost as much as a step's overhead; 0 turns speculation off
    # A longer sequence cannot use the paged cache: its prompt comes whole, and it shares no prefix.
    paged_length: int | None = None


class Runner(Protocol):
    capacity: Capacity
    description: str

    def step(self, chunks: Sequence[Chunk]) -> list[Pick]:
        """Run the chunks, store their keys and values, and answer their queries in order.

        A chunk may read blocks that an earlier chunk of the same step fills.
        """
