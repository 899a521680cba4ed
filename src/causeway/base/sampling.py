"""The parameters that shape the choice of each token: their ranges, defaults and meanings.

This is their one definition. A request's `Parameters` extend it, and runners read its fields.
"""

import hashlib
import math
import struct
from typing import Annotated

from pydantic import Field

from causeway.base.validation import Integer, Number, Value, option

_PLACE = struct.Struct("<3Q")


class Sampling(Value):
    """The defaults are transformers'. A checkpoint or a handler may have its own."""

    temperature: Number = option(1.0, "0 is greedy.", ge=0, le=1e6)
    top_k: Integer = option(50, "Keep this many of the likeliest tokens. 0 and -1 keep all.", ge=-1)
    top_p: Number = option(
        1.0, "Keep the likeliest tokens that hold this much probability.", gt=0, le=1
    )
    min_p: Number = option(0.0, "Least probability, against the best's.", ge=0, le=1)
    typical_p: Number = option(1.0, "Keep the most typical tokens that hold this much.", gt=0, le=1)
    repetition_penalty: Number = option(
        1.0, "Above 1 discourages tokens of the prompt and the reply.", ge=1e-6, le=1e6
    )
    presence_penalty: Number = option(
        0.0, "Taken from the logit of each token of the reply.", ge=-2, le=2
    )
    frequency_penalty: Number = option(0.0, "The same, for each time that it occurs.", ge=-2, le=2)
    min_new_tokens: Integer = option(0, "End tokens are forbidden until this many are made.", ge=0)
    no_repeat_ngram_size: Integer = option(0, "No run of this many tokens occurs twice.", ge=0)
    logit_bias: dict[int, Annotated[Number, Field(ge=-100, le=100)]] = option(
        {}, "Added to logits.", "a map from token ids to numbers from -100 to 100"
    )
    bad_words_ids: list[Annotated[list[Integer], Field(min_length=1)]] = option(
        [], "Forbidden runs of tokens.", "a list of non-empty lists of token ids"
    )
    suppress_tokens: list[Integer] = option([], "Forbidden tokens.", "a list of token ids")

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


def random_key(seed: int, sample: int, position: int) -> tuple[int, int]:
    """Return two random 32-bit numbers that depend on their place, not on what was drawn before."""
    digest = hashlib.blake2b(_PLACE.pack(seed, sample, position), digest_size=8).digest()
    return struct.unpack("<2I", digest)
