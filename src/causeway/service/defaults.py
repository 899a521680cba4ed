"""Filling in what a request leaves unset, down to the rules that the engine draws by."""

import logging
import secrets
from collections.abc import Mapping
from typing import Any

from causeway.base.errors import RequestError, brief
from causeway.base.sampling import FILTERS, Sampling
from causeway.runners.base import Rules
from causeway.service.cost import Budget, Cost, Prices
from causeway.service.parameters import (
    ALIASES,
    NEUTRAL,
    NEW_TOKENS,
    Parameters,
    is_neutral,
    parse_parameters,
)
from causeway.service.request import Request
from causeway.text.prompts import Encoded, Fit, Prompter

logger = logging.getLogger("causeway")

_COLDEST = 1e-6  # any colder is greedy in all but name, and overflows


class ModelDefaults:
    """What a checkpoint says about generating from it."""

    def __init__(
        self, config: Mapping[str, Any], generation: Mapping[str, Any], tokenizer_eos: int | None
    ) -> None:
        self.end_tokens = {tokenizer_eos} if tokenizer_eos is not None else set()
        for source in (config, config.get("text_config") or {}, generation):
            named = source.get("eos_token_id")
            self.end_tokens |= {
                token
                for token in (named if isinstance(named, list) else [named])
                if isinstance(token, int)
            }
        usable: dict[str, Any] = {}
        for key, value in (generation or config).items():
            if key in ("eos_token_id", "num_return_sequences", "seed") or value is None:
                continue
            if key in NEUTRAL and not is_neutral(key, value):
                logger.warning(
                    "the checkpoint sets %s to %s, which is not supported", key, brief(value)
                )
            elif ALIASES.get(key, key) in Parameters.model_fields:
                try:
                    usable |= parse_parameters({key: value}).given()
                except RequestError as error:
                    logger.warning("leaving out a default of the checkpoint: %s", error)
        self.parameters = Parameters(**usable)


class Resolved:
    """A request with every parameter settled: its own, else its dialect's, else the model's."""

    def __init__(self, request: Request, model: ModelDefaults, prompter: Prompter) -> None:
        self._request = request
        self._layers = (request.parameters, request.defaults, model.parameters)
        self._table_size = prompter.table_size
        self._context = prompter.context
        merged = model.parameters.given() | request.defaults.given() | request.parameters.given()
        self.parameters = p = Parameters.model_construct(**merged)
        prompter.check_tokens("logit_bias", list(p.logit_bias))
        prompter.check_tokens("suppress_tokens", p.suppress_tokens)
        prompter.check_tokens("eos_token_id", p.eos_token_id or ())
        prompter.check_tokens("bad_words_ids", [t for word in p.bad_words_ids for t in word])

        self._seed = secrets.randbits(53) if p.seed in (None, -1) else p.seed or 0
        ends = model.end_tokens if p.eos_token_id is None else p.eos_token_id
        prompter.check_tokens("stop_token_ids", p.stop_token_ids or ())
        wanted = [*(() if p.ignore_eos else ends), *(p.stop_token_ids or ())]
        self._end_tokens = frozenset(token for token in wanted if 0 <= token < self._table_size)
        self._alternatives = p.top_n_tokens or 0 if p.wants_details else None
        self.sampling = self._sampling()

    def fit(self) -> Fit:
        p = self.parameters
        wanted = NEW_TOKENS if p.max_new_tokens is None else p.max_new_tokens
        trim_to = self._context - min(wanted, self._context // 2)
        return Fit(
            longest=self._context - (wanted > 0),
            trim_to=trim_to if self._request.trim or p.truncate else None,
            truncate=p.truncate,
            variables=p.chat_template_kwargs or {},
        )

    def rules(self, prompt: Encoded, index: int, sample: int, adapter: int) -> Rules:
        p = self.parameters
        return Rules(
            prompt_length=len(prompt.tokens),
            max_new_tokens=self._new_tokens(len(prompt.tokens)),
            sampling=self.sampling,
            seed=self._seed % 2**64,
            sample=self._request.first_sample + sample,
            end_tokens=self._end_tokens,
            max_time=p.max_time,
            alternatives=self._alternatives,
            score_from=self._score_from(index),
            keep_logits=self._request.keep_logits,
            adapter=adapter,
            keep_hidden=self._request.keep_hidden,
        )

    def cost(self, budget: Budget, prices: Prices, has_grammar: bool) -> Cost:
        """Before any prompt is charged to it."""
        return Cost(
            budget,
            prices,
            samples=self._request.samples,
            alternatives=self._alternatives,
            logits=self._table_size * self._request.keep_logits,
            biases=len(self.sampling.biases()),
            has_grammar=has_grammar,
            keeps_hidden=self._request.keep_hidden,
        )

    def charge(self, cost: Cost, index: int, length: int) -> None:
        scored = length - (self._score_from(index) or length)
        cost.add(length, self._new_tokens(length), scored, bool(self._request.score_from))

    def _score_from(self, index: int) -> int | None:
        if starts := self._request.score_from:
            return starts[index]
        return 1 if self.parameters.decoder_input_details else None

    def _new_tokens(self, prompt_length: int) -> int:
        room = self._context - prompt_length
        for layer in self._layers:
            if layer.max_new_tokens is not None:
                return min(layer.max_new_tokens, room)
            if layer.max_length and layer.max_length > prompt_length:
                return min(layer.max_length - prompt_length, room)
            if layer.max_length and layer is self._request.parameters:
                raise RequestError(
                    f"max_length must be above the prompt's {prompt_length} tokens, got "
                    f"{layer.max_length}: raise it, or use max_new_tokens",
                    "max_length",
                )
        return min(NEW_TOKENS, room)

    def _sampling(self) -> Sampling:
        """As runners take it: greedy is a temperature of 0, and a top_k of 0 keeps all."""
        p = self.parameters
        asked = self._request.parameters
        values = {name: getattr(p, name) for name in Sampling.model_fields}
        samples = asked.do_sample
        if samples is None:
            samples = bool(asked.model_fields_set.intersection(FILTERS) or p.do_sample)
        if not samples or p.temperature < _COLDEST:
            values = {name: values[name] for name in values.keys() - FILTERS}
            values |= {"temperature": 0.0, "top_k": 0}
        elif not 0 < p.top_k < self._table_size:
            values["top_k"] = 0
        for name in ("min_new_tokens", "no_repeat_ngram_size"):
            values[name] = min(values[name], self._context)
        # As in transformers, an end token alone is no bad word.
        values["bad_words_ids"] = [
            word for word in p.bad_words_ids if word[1:] or word[0] not in self._end_tokens
        ]
        values["suppress_tokens"] = list(set(p.suppress_tokens))
        return Sampling.model_construct(**values)
