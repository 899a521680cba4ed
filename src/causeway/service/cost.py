"""What a request will take, in memory and in tokens, worked out before any of it is spent.

Each figure is an upper bound: a reply is counted at its full `max_new_tokens`. The KV cache is not
counted, as the scheduler shares that out.
"""

from collections import Counter
from dataclasses import dataclass

from causeway.base.errors import RequestError
from causeway.base.machine import format_bytes


@dataclass(frozen=True)
class Prices:
    """Bytes for each thing that a reply holds, in the form that its caller takes it."""

    scored_token: int
    alternative: int
    logit: int


AS_OBJECTS = Prices(scored_token=900, alternative=450, logit=4)
AS_JSON = Prices(scored_token=1400, alternative=800, logit=48)
BYTES_PER_CHARACTER = 200  # of a text, while the tokenizer works on it
_REPLY = 8192
_GUIDE = 2**19  # a reply's own copy of its grammar
_HIDDEN_STATE = 4 * 8192  # of the widest models
_BIAS = 24
_PROMPT_TOKEN = 64
_NEW_TOKEN = 160


@dataclass(frozen=True)
class Budget:
    memory: int  # for one request, and for all the large ones that run together
    tokens: int


class Cost:
    """A running total over a request's prompts, which raises as soon as it is over the budget."""

    def __init__(
        self,
        budget: Budget,
        prices: Prices,
        *,
        samples: int,
        alternatives: int | None,
        logits: int,
        biases: int,
        has_grammar: bool,
        keeps_hidden: bool = False,
    ) -> None:
        """`alternatives` is None if no token is scored, and `logits` 0 if none are kept."""
        self._budget = budget
        self._prices = prices
        self._samples = samples
        self._alternatives = alternatives
        self._logits = logits
        self._per_scored = prices.scored_token + keeps_hidden * _HIDDEN_STATE
        self._fixed = _REPLY + biases * _BIAS + has_grammar * _GUIDE
        # Each by the factor that a caller could lower.
        self._memory: Counter[str] = Counter()
        self._tokens: Counter[str] = Counter()

    @property
    def memory(self) -> int:
        return self._memory.total()

    def add(self, length: int, new_tokens: int, scored: int, is_window: bool = False) -> None:
        """A prompt of `length` tokens, of which the last `scored` are scored."""
        prices = self._prices
        samples = self._samples
        size = "the text's length, or raise stride" if is_window else "the prompts' length"
        detailed = scored + (0 if self._alternatives is None else new_tokens)
        memory = {
            "the number of prompts": self._fixed,
            size: length * _PROMPT_TOKEN + scored * self._per_scored,
            "max_new_tokens": new_tokens * _NEW_TOKEN + (detailed - scored) * prices.scored_token,
            "top_n_tokens (logprobs)": detailed * (self._alternatives or 0) * prices.alternative,
            "the text's length, or set return_logits to false": (
                length * self._logits * prices.logit
            ),
        }
        self._memory.update({factor: samples * amount for factor, amount in memory.items()})
        # Samples share their prompt, unless it is scored.
        self._tokens[size] += length + (samples - 1) * scored
        self._tokens["max_new_tokens"] += samples * new_tokens

        budget = self._budget
        if self.memory > budget.memory:
            found = f"at least {format_bytes(self.memory)} of memory"
            raise self._refusal(found, format_bytes(budget.memory), self._memory, "memory")
        if self._tokens.total() > budget.tokens:
            found = f"at least {self._tokens.total()} tokens"
            raise self._refusal(found, str(budget.tokens), self._tokens, "tokens")

    def _refusal(self, found: str, most: str, shares: Counter[str], kind: str) -> RequestError:
        ((factor, _),) = shares.most_common(1)
        return RequestError(
            f"the request could take {found}, and the budget (max_request_{kind}) is {most}: "
            f"lower {'n or ' * (self._samples > 1)}{factor}"
        )
