"""Filling in what a request leaves unset, down to the rules that the engine draws by."""

import logging
import math
import secrets
from collections.abc import Mapping
from typing import Any

from causeway.base.errors import RequestError, brief
from causeway.engine.rules import Rules
from causeway.runners.base import Sampling
from causeway.service.parameters import ALIASES, NEUTRAL, Parameters, is_neutral, parse_parameters
from causeway.service.request import Request
from causeway.text.prompts import Encoded, Fit, Prompter

logger = logging.getLogger("causeway")

_NEW_TOKENS = 256
_TOP_K = 50  # transformers' default
_SAMPLING_OPTIONS = frozenset({"temperature", "top_k", "top_p", "min_p", "typical_p"})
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

    def __init__(
        self, request: Request, model: ModelDefaults, table_size: int, context: int
    ) -> None:
        self._request = request
        self._layers = (request.parameters, request.defaults, model.parameters)
        self._table_size, self._context = table_size, context
        merged = model.parameters.given() | request.defaults.given() | request.parameters.given()
        self.parameters = p = Parameters.model_construct(**merged)
        self.seed = secrets.randbits(53) if p.seed in (None, -1) else p.seed or 0
        ends = model.end_tokens if p.eos_token_id is None else p.eos_token_id
        self.end_tokens = frozenset(token for token in ends if 0 <= token < table_size)

    def check_tokens(self, prompter: Prompter) -> None:
        p = self.parameters
        prompter.check_tokens("logit_bias", list(p.logit_bias or ()))
        prompter.check_tokens("suppress_tokens", p.suppress_tokens or ())
        prompter.check_tokens("eos_token_id", p.eos_token_id or ())
        prompter.check_tokens("bad_words_ids", [t for word in p.bad_words_ids or () for t in word])

    def fit(self) -> Fit:
        p = self.parameters
        wanted = _NEW_TOKENS if p.max_new_tokens is None else p.max_new_tokens
        trim_to = self._context - min(wanted, self._context // 2)
        return Fit(
            longest=self._context - (wanted > 0),
            trim_to=trim_to if self._request.trim or p.truncate else None,
            truncate=p.truncate,
            variables=p.chat_template_kwargs or {},
        )

    def rules(self, prompt: Encoded, index: int, sample: int, adapter: int) -> Rules:
        p = self.parameters
        starts = self._request.score_from
        suppressed = [(token, -math.inf) for token in p.suppress_tokens or ()]
        return Rules(
            max_new_tokens=self._new_tokens(len(prompt.tokens)),
            sampling=self._sampling(),
            seed=self.seed % 2**64,
            sample=self._request.first_sample + sample,
            end_tokens=self.end_tokens,
            min_new_tokens=p.min_new_tokens or 0,
            max_time=p.max_time,
            presence_penalty=p.presence_penalty or 0.0,
            frequency_penalty=p.frequency_penalty or 0.0,
            no_repeat_ngram_size=min(p.no_repeat_ngram_size or 0, self._context),
            biases=(*(p.logit_bias or {}).items(), *suppressed),
            # As in transformers, an end token alone is no bad word.
            bad_words=tuple(
                word for word in p.bad_words_ids or () if word[1:] or word[0] not in self.end_tokens
            ),
            alternatives=p.top_n_tokens or 0 if p.wants_details else None,
            score_from=starts[index] if starts else 1 if p.decoder_input_details else None,
            keep_logits=self._request.keep_logits,
            adapter=adapter,
        )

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
        return min(_NEW_TOKENS, room)

    def _sampling(self) -> Sampling:
        p, asked = self.parameters, self._request.parameters
        samples = asked.do_sample
        if samples is None:
            samples = bool(_SAMPLING_OPTIONS & asked.model_fields_set or p.do_sample)
        temperature = 1.0 if p.temperature is None else p.temperature
        penalty = p.repetition_penalty or 1.0
        if not samples or temperature < _COLDEST:
            return Sampling(penalty, temperature=0.0)
        top_k = _TOP_K if p.top_k is None else p.top_k
        return Sampling(
            penalty,
            temperature,
            top_k if 0 < top_k < self._table_size else 0,
            p.top_p or 1.0,
            p.min_p or 0.0,
            p.typical_p or 1.0,
        )
