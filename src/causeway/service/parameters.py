"""The parameters of a request: their names, their ranges, and the names that others give them."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from causeway.base.errors import RequestError, brief, unknown
from causeway.base.sampling import FILTERS, Sampling
from causeway.base.validation import Integer, Number, option, validate
from causeway.text.grammars import Grammar, read_grammar
from causeway.text.messages import read_content

MOST_ALTERNATIVES = 100
NEW_TOKENS = 256  # where nothing names a length
CHAT_SAMPLING: dict[str, Any] = {"do_sample": True, "temperature": 0.7, "top_p": 0.9}


_Bias = Annotated[float, Field(allow_inf_nan=True, le=1e30)]  # minus infinity bans a token


def _listed(value: object) -> object:
    return [value] if isinstance(value, str | int) else value


def alternatives_count(description: str, default: int | None = None) -> Any:
    return option(default, description, ge=0, le=MOST_ALTERNATIVES)


def cache_salt_field() -> Any:
    description = "Only requests with the same salt share cached prompts."
    return option(None, description, "a string of at most 1024 characters", max_length=1024)


def _pairs(value: object) -> object:
    """Turn transformers' other form of `sequence_bias`, a map from tuples, into pairs."""
    return list(value.items()) if isinstance(value, Mapping) else value


class Parameters(Sampling):
    """`given()` tells which were set. The rest come from a handler's or a checkpoint's defaults."""

    max_new_tokens: Integer | None = option(None, "Most tokens to generate.", ge=0)
    max_length: Integer | None = option(
        None, "Most tokens in the prompt and the reply together.", ge=1
    )
    min_length: Integer | None = option(
        None, "End tokens are forbidden until the prompt and the reply are this long.", ge=0
    )
    max_time: Number | None = option(
        None, "Most seconds to take.", "a number of seconds above 0", gt=0
    )
    do_sample: bool | None = option(None, "False is greedy.")
    eos_token_id: Annotated[list[Integer], BeforeValidator(_listed)] | None = option(
        None, "End tokens, in place of the model's.", "a token id or a list of them"
    )
    stop_token_ids: list[Integer] | None = option(
        None, "End tokens, beside the model's.", "a list of token ids"
    )
    begin_suppress_tokens: list[Integer] = option(
        [], "Tokens that may not open the reply.", "a list of token ids"
    )
    sequence_bias: Annotated[
        list[tuple[Annotated[list[Integer], Field(min_length=1)], _Bias]], BeforeValidator(_pairs)
    ] = option(
        [],
        "Added to the last token of each run, where the others have just occurred.",
        "a list of pairs, each a non-empty list of token ids and a number",
    )
    forced_bos_token_id: Integer | None = option(None, "Follows a prompt of one token.", ge=0)
    forced_eos_token_id: Annotated[list[Integer], BeforeValidator(_listed)] | None = option(
        None, "The last token of a reply that reaches its limit.", "a token id or a list of them"
    )
    thinking_token_budget: Integer | None = option(
        None, "A reasoning model's thought is closed after this many tokens.", ge=0
    )
    ignore_eos: bool | None = option(None, "The model's end tokens do not end the reply.")
    include_stop_str_in_output: bool | None = option(
        None, "The reply keeps the stop string that ends it."
    )
    skip_special_tokens: bool | None = option(None, "False leaves special tokens in the text.")
    prediction: Any = option(
        None, "A text that the reply is likely to repeat, to guess tokens from."
    )
    stop_sequences: (
        Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_listed)] | None
    ) = option(
        None, "The reply ends before the first of these.", "a non-empty string or a list of them"
    )
    num_return_sequences: Integer | None = option(None, "Replies to each prompt.", ge=1)
    seed: Integer | None = option(
        None,
        "Makes sampling repeatable. -1 takes a fresh one.",
        "a whole number of at most 64 bits",
        ge=-(2**63),
        lt=2**64,
    )
    truncate: Integer | None = option(
        None, "Keep only this many of the prompt's last tokens.", ge=1
    )
    return_full_text: bool | None = option(None, "Put the prompt before the reply.")
    details: bool | None = option(None, "Report each new token's log-probability.")
    decoder_input_details: bool | None = option(None, "Report those of the prompt's tokens too.")
    top_n_tokens: Integer | None = alternatives_count(
        "Report this many of the likeliest tokens at each position."
    )
    response_format: Any = option(None, "A constraint on the reply, in OpenAI's form or TGI's.")
    grammar: Any = option(None, "The same.")
    adapter_id: str | None = option(None, "Which LoRA adapter answers.", "an adapter's name")
    cache_salt: str | None = cache_salt_field()
    chat_template_kwargs: dict[str, Any] | None = option(None, "Variables for the chat template.")

    @property
    def wants_details(self) -> bool:
        return bool(self.details or self.decoder_input_details) or self.top_n_tokens is not None

    def constraint(self) -> Grammar | None:
        names = [name for name in ("response_format", "grammar") if getattr(self, name) is not None]
        found = [grammar for name in names if (grammar := read_grammar(getattr(self, name), name))]
        if len(found) > 1:
            raise RequestError(
                "response_format and grammar both constrain the reply: give one", "grammar"
            )
        return found[0] if found else None

    def predicted_text(self) -> str:
        """Return the text of `prediction`, which may be OpenAI's object with a `content`."""
        given = self.prediction or ""
        return read_content(
            given.get("content") if isinstance(given, Mapping) else given, "prediction"
        )

    def given(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.model_fields_set}

    def over(self, defaults: "Parameters") -> "Parameters":
        """Fill in from `defaults` whatever these parameters neither set nor contradict."""
        given = self.given()
        asks_to_sample: dict[str, Any] = {"do_sample": True} if given.keys() & FILTERS else {}
        return Parameters.model_construct(
            **unset_defaults(given, defaults.given()) | asks_to_sample | given
        )


ALIASES = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "n": "num_return_sequences",
    "stop": "stop_sequences",
    "stop_strings": "stop_sequences",
}

# Setting one of these parameters sets aside the default of another.
_CONTRADICTS = {
    **dict.fromkeys(FILTERS, "do_sample"),
    "max_length": "max_new_tokens",
    "grammar": "response_format",
    "response_format": "grammar",
}

# transformers' ways of choosing tokens that Causeway lacks, and the value that turns each off.
UNSUPPORTED_DECODING: dict[str, object] = {
    **dict.fromkeys(["num_beams", "encoder_repetition_penalty", "guidance_scale"], 1),
    **dict.fromkeys(["penalty_alpha", "epsilon_cutoff", "eta_cutoff"], 0),
    **dict.fromkeys(["force_words_ids", "constraints", "dola_layers", "top_h"], None),
    **dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config"], None),
    "encoder_no_repeat_ngram_size": 0,
    "token_healing": False,
}
# Those, with the other settings of transformers and TGI that are accepted only when they are off.
NEUTRAL: dict[str, object] = {
    **UNSUPPORTED_DECODING,
    **dict.fromkeys(["num_beam_groups", "best_of", "length_penalty"], 1),
    "diversity_penalty": 0,
    **dict.fromkeys(["watermark", "early_stopping", "stream"], False),
    **dict.fromkeys(["output_scores", "output_logits", "output_attentions"], False),
    **dict.fromkeys(["output_hidden_states", "return_dict_in_generate"], False),
    **dict.fromkeys(["remove_invalid_values", "clean_up_tokenization_spaces"], False),
    **dict.fromkeys(["tools", "tool_choice", "handle_long_generation", "prefix"], None),
}
INERT = frozenset(
    {"use_cache", "pad_token_id", "bos_token_id", "options", "cache_implementation", "low_memory"}
    | {"renormalize_logits", "prompt_lookup_num_tokens", "batch_size"}
)
KNOWN = frozenset({*Parameters.model_fields, *ALIASES, *NEUTRAL, *INERT})


def unset_defaults(own: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults that `own` neither sets nor contradicts, under any parameter's names."""
    names = {ALIASES.get(key, key) for key, value in own.items() if value is not None}
    names |= {_CONTRADICTS[name] for name in names & _CONTRADICTS.keys()}
    return {key: value for key, value in defaults.items() if ALIASES.get(key, key) not in names}


def is_neutral(name: str, value: object) -> bool:
    neutral = NEUTRAL[name]
    if neutral is None:
        return value in (None, "", [], {})
    return value == neutral or str(value).lower() in (str(neutral).lower(), f"{neutral}.0")


def parse_parameters(*layers: Mapping[str, Any]) -> Parameters:
    """Validate parameters under any of their names. A later layer wins over an earlier one."""
    values: dict[str, Any] = {}
    spelling: dict[str, str] = {}
    for layer in layers:
        for written, value in layer.items():
            name = ALIASES.get(written, written)
            if name not in KNOWN:
                raise RequestError(unknown("parameter", written, KNOWN), str(written))
            if value is None or name in INERT:
                continue
            rival = spelling.get(name, written)
            if rival != written and layer.get(rival) not in (None, value):
                raise RequestError(f"{rival} and {written} are one parameter: give one", written)
            values[name] = value
            spelling[name] = written
    for name in values.keys() & NEUTRAL.keys():
        if not is_neutral(name, value := values.pop(name)):
            raise RequestError(f"{name} is not supported, got {brief(value)}: leave it out", name)
    return validate(Parameters, values, "parameter", spelling)
