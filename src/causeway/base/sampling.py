"""The parameters that shape the choice of each token: their ranges, defaults and meanings.

This is their one definition. A request's `Parameters` extend it, and runners read its fields.
"""

import hashlib
import math
import struct
from typing import Annotated, Any

from pydantic import Field

from causeway.base.validation import Integer, Number, Value, whole_number

_PLACE = struct.Struct("<3Q")


def _share(description: str) -> Any:
    return Field(default=1.0, gt=0, le=1, title="above 0 and at most 1", description=description)


def _penalty(description: str) -> Any:
    return Field(default=0.0, ge=-2, le=2, title="from -2 to 2", description=description)


class Sampling(Value):
    """The defaults are transformers'. A checkpoint or a handler may have its own."""

    temperature: Number = Field(
        default=1.0, ge=0, le=1e6, title="from 0 to 1000000", description="0 is greedy."
    )
    top_k: Integer = whole_number(
        -1, "Keep this many of the likeliest tokens. 0 and -1 keep all.", default=50
    )
    top_p: Number = _share("Keep the likeliest tokens that hold this much probability.")
    min_p: Number = Field(
        default=0.0,
        ge=0,
        le=1,
        title="from 0 to 1",
        description="Least probability, against the best's.",
    )
    typical_p: Number = _share("Keep the most typical tokens that hold this much.")
    repetition_penalty: Number = Field(
        default=1.0,
        ge=1e-6,
        le=1e6,
        title="from 0.000001 to 1000000",
        description="Above 1 discourages tokens of the prompt and the reply.",
    )
    presence_penalty: Number = _penalty("Taken from the logit of each token of the reply.")
    frequency_penalty: Number = _penalty("The same, for each time that it occurs.")
    min_new_tokens: Integer = whole_number(
        0, "End tokens are forbidden until this many are made.", default=0
    )
    no_repeat_ngram_size: Integer = whole_number(
        0, "No run of this many tokens occurs twice.", default=0
    )
    logit_bias: dict[int, Annotated[Number, Field(ge=-100, le=100)]] = Field(
        default={},
        title="a map from token ids to numbers from -100 to 100",
        description="Added to logits.",
    )
    bad_words_ids: list[Annotated[list[Integer], Field(min_length=1)]] = Field(
        default=[],
        title="a list of non-empty lists of token ids",
        description="Forbidden runs of tokens.",
    )
    suppress_tokens: list[Integer] = Field(
        default=[], title="a list of token ids", description="Forbidden tokens."
    )

    @property
    def has_penalties(self) -> bool:
        """Whether a token's logit depends on the tokens before it."""
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    def biases(self) -> dict[int, float]:
        """What is added to logits at every position. Minus infinity forbids a token."""
        single_words = (word[0] for word in self.bad_words_ids if len(word) == 1)
        return self.logit_bias | dict.fromkeys((*self.suppress_tokens, *single_words), -math.inf)


# Naming one of these in a request asks for sampling. They are in the order that they apply in.
FILTERS = ("temperature", "top_k", "top_p", "min_p", "typical_p")


def uniform(seed: int, sample: int, position: int) -> float:
    """A random number in [0, 1) that is a function of its place, not of what was drawn before."""
    digest = hashlib.blake2b(_PLACE.pack(seed, sample, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53
