"""`generate`'s many sources of settings, as Causeway's parameters."""

import re
from typing import Any

import torch
import transformers

from causeway.base.errors import RequestError
from causeway.base.sampling import FILTERS, Sampling
from causeway.compat.fallback import LazyCache, NeedsTransformers
from causeway.service.parameters import (
    KNOWN,
    UNSUPPORTED_DECODING,
    Parameters,
    is_neutral,
    parse_parameters,
)

# A checkpoint's own defaults come in through its generation config, so the rest are transformers'.
_USUAL = {name: Sampling.model_fields[name].default for name in (*FILTERS, "repetition_penalty")}
_UNASKED_TOKENS = 20
_OUTPUTS = ("return_dict_in_generate", "output_scores", "output_logits", "output_hidden_states")
# Keys of a generation config that choose how transformers works, and not what comes of it.
_INERT = re.compile(
    "transformers_version|_from_model_config|_commit_hash|synced_gpus|use_model_defaults"
    "|is_assistant|(num_)?assistant_.*|target_lookbehind|max_matching_ngram_size|use_mtp"
    "|speculation_type|.*cache.*|.*compile.*|prefill_chunk_size|generation_kwargs"
    "|continuous_batching_config|decoder_start_token_id|pad_token_id|remove_invalid_values"
)


def merge(own: Any, given: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """The model's generation config, under the one that was given, under the call's arguments."""
    merged: dict[str, Any] = {}
    for config in filter(None, (own, given)):
        merged |= {k: v for k, v in config.to_diff_dict().items() if k in KNOWN and v is not None}
    # `generate(**config.to_dict())` also brings whatever was stored in that config.
    stored = vars(own).keys() - KNOWN - vars(transformers.GenerationConfig()).keys()
    if "top_k" in arguments and arguments["top_k"] is None:
        arguments = arguments | {"top_k": 0}
    return merged | {name: value for name, value in arguments.items() if name not in stored}


def is_input(name: str, value: object) -> bool:
    """Whether an argument of `generate` is for the model, or for a method that the engine lacks."""
    is_data = isinstance(value, torch.Tensor | transformers.Cache | LazyCache) or callable(value)
    return name not in KNOWN and (is_data or name in ("image_sizes", "custom_generate"))


def check_engine_can(settings: dict[str, Any]) -> None:
    for name in (*UNSUPPORTED_DECODING, "output_attentions"):
        if settings.get(name) is not None and not is_neutral(name, settings[name]):
            raise NeedsTransformers(name)


def to_parameters(settings: dict[str, Any], width: int, seed: int) -> Parameters:
    """`width` is the padded prompt's length, which transformers' length limits count from."""
    values = _USUAL | {
        name: value
        for name, value in settings.items()
        if value is not None and name not in _OUTPUTS and not _INERT.fullmatch(name)
    }
    longest = values.pop("max_length", None)
    shortest = values.pop("min_length", 0)
    values.setdefault("max_new_tokens", longest - width if longest else _UNASKED_TOKENS)
    values.setdefault("min_new_tokens", max(0, shortest - width))
    if values["max_new_tokens"] < 1:
        raise RequestError(
            f"there is no room for a token after the prompt's {width}: set max_new_tokens",
            "max_length",
        )
    for beams_only in ("early_stopping", "length_penalty"):
        values.pop(beams_only, None)
    if not values.setdefault("do_sample", False):
        values = {name: value for name, value in values.items() if name not in FILTERS}
    ends = values.get("eos_token_id", [])
    return parse_parameters(
        values | {"eos_token_id": ends.tolist() if hasattr(ends, "tolist") else ends, "seed": seed}
    )


def processors(p: Parameters, width: int, custom: list[Any]) -> Any:
    """transformers' own chain for these parameters, with the caller's in its usual place."""
    t = transformers
    ends = p.eos_token_id
    chain: list[Any] = []
    if p.sequence_bias:
        runs: Any = {tuple(run): bias for run, bias in p.sequence_bias}
        chain.append(t.SequenceBiasLogitsProcessor(runs))
    if p.repetition_penalty != 1:
        chain.append(t.RepetitionPenaltyLogitsProcessor(float(p.repetition_penalty)))
    if p.no_repeat_ngram_size:
        chain.append(t.NoRepeatNGramLogitsProcessor(p.no_repeat_ngram_size))
    if p.bad_words_ids:
        chain.append(t.NoBadWordsLogitsProcessor(p.bad_words_ids, ends or None))
    if p.min_new_tokens and ends:
        chain.append(t.MinNewTokensLengthLogitsProcessor(width, p.min_new_tokens, ends))
    if p.forced_bos_token_id is not None:
        chain.append(t.ForcedBOSTokenLogitsProcessor(p.forced_bos_token_id))
    if p.forced_eos_token_id:
        longest = width + (p.max_new_tokens or 0)
        chain.append(t.ForcedEOSTokenLogitsProcessor(longest, p.forced_eos_token_id))
    if p.suppress_tokens:
        chain.append(t.SuppressTokensLogitsProcessor(p.suppress_tokens))
    if p.begin_suppress_tokens:
        first = width + (width == 1 and p.forced_bos_token_id is not None)
        chain.append(t.SuppressTokensAtBeginLogitsProcessor(p.begin_suppress_tokens, first))
    if p.logit_bias or p.presence_penalty or p.frequency_penalty:
        raise RequestError(
            "OpenAI's penalties do not go with logits_processor or scores: leave them out"
        )
    chain += custom
    warpers = (
        t.TemperatureLogitsWarper,
        t.TopKLogitsWarper,
        t.TopPLogitsWarper,
        t.MinPLogitsWarper,
        t.TypicalLogitsWarper,
    )
    for name, warper in zip(FILTERS, warpers if p.do_sample else (), strict=False):
        if (value := getattr(p, name)) and value > 0 and (value != 1 or name in ("top_k", "min_p")):
            chain.append(warper(value))
    return t.LogitsProcessorList(chain)
