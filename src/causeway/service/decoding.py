"""A request's parameters, turned into the settings and logits processors of its sequences."""

import secrets
from collections.abc import Iterator
from dataclasses import replace

from causeway.base.errors import RequestError
from causeway.base.sampling import FILTERS, Sampling
from causeway.engine.processors import ForceAt, NoRepeatNgram, Processor, SequenceBias, SuppressAt
from causeway.runners.base import SequenceParams
from causeway.service.defaults import ModelDefaults
from causeway.service.parameters import NEW_TOKENS, Parameters
from causeway.service.request import Request
from causeway.text.prompts import Encoded, Prompter, Truncation

_COLDEST = 1e-6  # any colder is greedy in all but name, and overflows
_TOKEN_LISTS = (
    *("logit_bias", "suppress_tokens", "begin_suppress_tokens"),
    *("eos_token_id", "stop_token_ids", "forced_eos_token_id"),
)


def choose_seed(asked: int | None) -> int:
    """Return the seed that was asked for, or a fresh one."""
    return secrets.randbits(53) if asked is None or asked == -1 else asked % 2**64


class Decoding:
    """Each parameter is the request's own, else its dialect's default, else the model's."""

    def __init__(
        self, request: Request, model: ModelDefaults, prompter: Prompter, adapter: int
    ) -> None:
        self._request = request
        self._context = prompter.context
        self.parameters = p = request.parameters.over(request.defaults).over(model.parameters)
        _check_tokens(p, prompter)
        ends = model.end_tokens if p.eos_token_id is None else p.eos_token_id
        wanted = [*(() if p.ignore_eos else ends), *(p.stop_token_ids or ())]
        end_tokens = frozenset(token for token in wanted if 0 <= token < prompter.table_size)
        self._shared = SequenceParams(
            prompt_length=0,
            max_new_tokens=0,
            sampling=_sampling(p, end_tokens, prompter),
            end_tokens=end_tokens,
            max_time=p.max_time,
            alternatives=p.top_n_tokens or 0 if p.wants_details else None,
            keep_logits=request.keep_logits,
            keep_hidden=request.keep_hidden,
            adapter=adapter,
        )
        # The runner bans a bad word of one token by itself.
        runs = [*p.sequence_bias, *((word, -float("inf")) for word in p.bad_words_ids if word[1:])]
        self._sequence_bias = SequenceBias(runs) if runs else None

    def fit(self) -> Truncation:
        """Return how long a prompt may be. Trimming leaves room for the reply, up to half."""
        p = self.parameters
        wanted = NEW_TOKENS if p.max_new_tokens is None else p.max_new_tokens
        return Truncation(
            longest=self._context - (wanted > 0),
            trim=self._request.trim,
            trim_to=self._context - min(wanted, self._context // 2),
            truncate=p.truncate,
            variables=p.chat_template_kwargs or {},
        )

    def params(self, index: int, prompt: Encoded) -> SequenceParams:
        """Return the settings of the first sample of the request's prompt at `index`."""
        p = self.parameters
        request = self._request
        length = len(prompt.tokens)
        sampling = self._shared.sampling
        if (shortest := (p.min_length or 0) - length) > 0 and not sampling.min_new_tokens:
            sampling = sampling.model_copy(update={"min_new_tokens": min(shortest, self._context)})
        score_from = min(prompt.private + 1, length) if p.decoder_input_details else None
        return replace(
            self._shared,
            prompt_length=length,
            max_new_tokens=min(self._new_tokens(length), self._context - length),
            sampling=sampling,
            seed=request.seeds[index] if request.seeds else choose_seed(p.seed),
            sample=request.first_sample,
            score_from=request.score_from[index] if request.score_from else score_from,
            # Otherwise a cache hit would confirm a guess at the operator's system prompt.
            cache_salt=("private " if prompt.private else "public ") + (p.cache_salt or ""),
        )

    def processors(self, params: SequenceParams, has_grammar: bool) -> Iterator[Processor]:
        """Yield one sequence's, in transformers' order. A grammar overrules a forced token."""
        p = self.parameters
        if self._sequence_bias:
            yield self._sequence_bias
        if params.sampling.no_repeat_ngram_size:
            yield NoRepeatNgram(params.sampling.no_repeat_ngram_size)
        is_bos_forced = p.forced_bos_token_id is not None and params.prompt_length == 1
        if p.begin_suppress_tokens:
            yield SuppressAt(params.prompt_length + is_bos_forced, p.begin_suppress_tokens)
        if is_bos_forced and not has_grammar:
            yield ForceAt(1, p.forced_bos_token_id or 0)
        if p.forced_eos_token_id and not has_grammar:
            last = params.prompt_length + params.max_new_tokens - 1
            choices = sorted(p.forced_eos_token_id)
            yield ForceAt(last, choices[params.key(last)[0] % len(choices)])

    def _new_tokens(self, prompt_length: int) -> int:
        p = self.parameters
        if p.max_new_tokens is not None:
            return p.max_new_tokens
        if p.max_length and p.max_length > prompt_length:
            return p.max_length - prompt_length
        if self._request.parameters.max_length:
            raise RequestError(
                f"max_length must be above the prompt's {prompt_length} tokens, got "
                f"{p.max_length}: raise it, or use max_new_tokens",
                "max_length",
            )
        return NEW_TOKENS


def _check_tokens(p: Parameters, prompter: Prompter) -> None:
    for name in _TOKEN_LISTS:
        prompter.check_tokens(name, list(getattr(p, name) or ()))
    prompter.check_tokens("forced_bos_token_id", [p.forced_bos_token_id or 0])
    prompter.check_tokens("bad_words_ids", [t for word in p.bad_words_ids for t in word])
    prompter.check_tokens("sequence_bias", [t for run, _ in p.sequence_bias for t in run])


def _sampling(p: Parameters, end_tokens: frozenset[int], prompter: Prompter) -> Sampling:
    """Return the runners' form: greedy is a temperature of 0, and a top_k of 0 keeps all."""
    values = {name: getattr(p, name) for name in Sampling.model_fields}
    if not p.do_sample or p.temperature < _COLDEST:
        values = {name: values[name] for name in values.keys() - FILTERS}
        values |= {"temperature": 0.0, "top_k": 0}
    elif not 0 < p.top_k < prompter.table_size:
        values["top_k"] = 0
    for name in ("min_new_tokens", "no_repeat_ngram_size"):
        values[name] = min(values[name], prompter.context)
    # As in transformers, an end token alone is no bad word.
    values["bad_words_ids"] = [w for w in p.bad_words_ids if w[1:] or w[0] not in end_tokens]
    values["suppress_tokens"] = list(set(p.suppress_tokens))
    return Sampling.model_construct(**values)
