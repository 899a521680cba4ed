"""What comes back from a request."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from causeway.base.errors import CausewayError
from causeway.text.prompts import Encoded

FinishReason = Literal["stop", "length", "error", "cancelled"]


@dataclass(frozen=True, slots=True)
class Token:
    """A token, and if it was scored, what the model thought of it before any penalty or filter."""

    id: int
    text: str
    logprob: float | None = None
    rank: int | None = None  # 1 for the likeliest
    alternatives: tuple["Token", ...] = ()  # the likeliest at this position
    special: bool = False
    start: int | None = None  # the characters that it covers, in a text that was scored
    end: int | None = None


@dataclass(frozen=True)
class Completion:
    """One reply to one prompt."""

    text: str
    finish_reason: FinishReason
    tokens: list[Token] = field(repr=False)  # the new ones, with the end token
    prompt_length: int  # in tokens
    seed: int
    seconds: float  # from submission to the last token
    error: str | None = None
    stop: str | None = None  # the stop string that ended it
    text_start: int = field(default=0, repr=False)  # where the new text begins in `text`
    prompt_ids: list[int] = field(default_factory=list, repr=False)
    cached_length: int = field(default=0, repr=False)  # tokens that the prefix cache supplied
    queued_seconds: float = field(default=0.0, repr=False)
    first_token_seconds: float = field(default=0.0, repr=False)
    prompt_tokens: list[Token] = field(default_factory=list, repr=False)  # if they were scored
    logits: NDArray[np.float32] | None = field(default=None, repr=False, compare=False)
    hidden: NDArray[np.float32] | None = field(default=None, repr=False, compare=False)
    trimmed_tokens: int = 0  # that were cut from the prompt
    prompt: Encoded | None = field(default=None, repr=False, compare=False)
    error_type: type[CausewayError] = field(default=CausewayError, repr=False)

    @property
    def prompt_text(self) -> str:
        return self.prompt.text if self.prompt else ""

    def raise_error(self) -> "Completion":
        """Raise if generation broke part-way or was cancelled; otherwise return this completion."""
        if self.finish_reason in ("error", "cancelled"):
            raise self.error_type(self.error or "the request was cancelled")
        return self


@dataclass(frozen=True, slots=True)
class Delta:
    """A step of one streamed reply. The last has `completion`, and perhaps no token."""

    index: int
    text: str
    token: Token | None
    completion: Completion | None = None
