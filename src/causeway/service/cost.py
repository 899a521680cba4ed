"""What a request will take, in memory and in tokens, worked out before any of it is spent.

Each figure is an upper bound: a reply is counted at its full `max_new_tokens`. The KV cache is not
counted, as the scheduler shares that out.
"""

from collections import Counter
from dataclasses import dataclass

from causeway.base.errors import RequestError
from causeway.base.machine import format_bytes
from causeway.runners.base import Capacity, SequenceParams
from causeway.service.request import Request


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
        self, budget: Budget, prices: Prices, request: Request, model: Capacity, has_grammar: bool
    ) -> None:
        self._budget = budget
        self._prices = prices
        self._samples = request.samples
        self._logits = model.vocabulary * request.keep_logits
        self._hidden = 4 * model.width * request.keep_hidden
        self._size = "the text's length" if request.score_from else "the prompts' length"
        self._size += ", or raise stride" * bool(request.score_from and not request.keep_hidden)
        self._fixed = _REPLY + has_grammar * _GUIDE
        # Each by the factor that a caller could lower.
        self._memory: Counter[str] = Counter()
        self._tokens: Counter[str] = Counter()
        self._plain = 0

    @property
    def memory(self) -> int:
        return self._memory.total()

    @property
    def reserved(self) -> int:
        """The memory that it waits for. Plain tokens need none, as the KV cache bounds them."""
        return self.memory - self._plain

    def add(self, params: SequenceParams) -> None:
        """Charge all the samples of one prompt."""
        prices = self._prices
        samples = self._samples
        length = params.prompt_length
        new_tokens = params.max_new_tokens
        scored = length - (params.score_from or length)
        detailed = 0 if params.alternatives is None else new_tokens
        sampling = params.sampling
        biases = sum(
            map(len, (sampling.logit_bias, sampling.suppress_tokens, sampling.bad_words_ids))
        )
        per_scored = prices.scored_token * params.needs_logits + self._hidden
        alternatives = (scored + detailed) * (params.alternatives or 0)
        memory = {
            "the number of prompts": self._fixed + biases * _BIAS,
            self._size: length * _PROMPT_TOKEN + scored * per_scored,
            "max_new_tokens": new_tokens * _NEW_TOKEN + detailed * prices.scored_token,
            "top_n_tokens (logprobs)": alternatives * prices.alternative,
            "the text's length, or set return_logits to false": (
                length * self._logits * prices.logit
            ),
        }
        self._memory.update({factor: samples * amount for factor, amount in memory.items()})
        self._plain += samples * new_tokens * _NEW_TOKEN
        # Samples share their prompt, unless it is scored.
        self._tokens[self._size] += length + (samples - 1) * scored
        self._tokens["max_new_tokens"] += samples * new_tokens
        self._check()

    def add_image(self, memory: int) -> None:
        self._memory["the number or size of the images"] += memory
        self._check()

    def _check(self) -> None:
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
