"""The parameters of a request: their names, their ranges, and the names that others give them."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from causeway.base.errors import RequestError, brief, unknown
from causeway.base.validation import Integer, Number, Value, validate
from causeway.text.grammars import Grammar, read_grammar

MOST_ALTERNATIVES = 100


def _listed(value: object) -> object:
    return [value] if isinstance(value, str | int) else value


def _count(least: int, description: str) -> Any:
    title = f"a whole number, {least} or more"
    return Field(default=None, ge=least, title=title, description=description)


def _share(description: str) -> Any:
    return Field(default=None, gt=0, le=1, title="above 0 and at most 1", description=description)


def _penalty(description: str) -> Any:
    return Field(default=None, ge=-2, le=2, title="from -2 to 2", description=description)


def _switch(description: str) -> Any:
    return Field(default=None, title="true or false", description=description)


class Parameters(Value):
    """None means unset."""

    max_new_tokens: Integer | None = _count(0, "Most tokens to generate.")
    max_length: Integer | None = _count(1, "Most tokens in the prompt and the reply together.")
    min_new_tokens: Integer | None = _count(0, "End tokens are forbidden until this many are made.")
    max_time: Number | None = Field(
        default=None, gt=0, title="a number of seconds above 0", description="Most seconds to take."
    )
    do_sample: bool | None = _switch("False is greedy.")
    temperature: Number | None = Field(
        default=None, ge=0, le=1e6, title="from 0 to 1000000", description="0 is greedy."
    )
    top_k: Integer | None = _count(-1, "Keep this many of the likeliest tokens. 0 and -1 keep all.")
    top_p: Number | None = _share("Keep the likeliest tokens that hold this much probability.")
    min_p: Number | None = Field(
        default=None,
        ge=0,
        le=1,
        title="from 0 to 1",
        description="Least probability, against the best's.",
    )
    typical_p: Number | None = _share("Keep the most typical tokens that hold this much.")
    repetition_penalty: Number | None = Field(
        default=None,
        ge=1e-6,
        le=1e6,
        title="from 0.000001 to 1000000",
        description="Above 1 discourages tokens of the prompt and the reply.",
    )
    presence_penalty: Number | None = _penalty("Taken from the logit of each token of the reply.")
    frequency_penalty: Number | None = _penalty("The same, for each time that it occurs.")
    no_repeat_ngram_size: Integer | None = _count(0, "No run of this many tokens occurs twice.")
    logit_bias: dict[int, Annotated[Number, Field(ge=-100, le=100)]] | None = Field(
        default=None,
        title="a map from token ids to numbers from -100 to 100",
        description="Added to logits.",
    )
    bad_words_ids: list[Annotated[list[Integer], Field(min_length=1)]] | None = Field(
        default=None,
        title="a list of non-empty lists of token ids",
        description="Forbidden runs of tokens.",
    )
    suppress_tokens: list[Integer] | None = Field(
        default=None, title="a list of token ids", description="Forbidden tokens."
    )
    eos_token_id: Annotated[list[Integer], BeforeValidator(_listed)] | None = Field(
        default=None,
        title="a token id or a list of them",
        description="End tokens, in place of the model's.",
    )
    stop_sequences: (
        Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_listed)] | None
    ) = Field(
        default=None,
        title="a non-empty string or a list of them",
        description="The reply ends before the first of these.",
    )
    num_return_sequences: Integer | None = _count(1, "Replies to each prompt.")
    seed: Integer | None = Field(
        default=None,
        ge=-(2**63),
        lt=2**64,
        title="a whole number of at most 64 bits",
        description="Makes sampling repeatable. -1 takes a fresh one.",
    )
    truncate: Integer | None = _count(1, "Keep only this many of the prompt's last tokens.")
    return_full_text: bool | None = _switch("Put the prompt before the reply.")
    details: bool | None = _switch("Report each new token's log-probability.")
    decoder_input_details: bool | None = _switch("Report those of the prompt's tokens too.")
    top_n_tokens: Integer | None = Field(
        default=None,
        ge=0,
        le=MOST_ALTERNATIVES,
        title=f"a whole number from 0 to {MOST_ALTERNATIVES}",
        description="Report this many of the likeliest tokens at each position.",
    )
    response_format: Any = Field(
        default=None, description="A constraint on the reply, in OpenAI's form or TGI's."
    )
    grammar: Any = Field(default=None, description="The same.")
    adapter_id: str | None = Field(
        default=None, title="an adapter's name", description="Which LoRA adapter answers."
    )
    chat_template_kwargs: dict[str, Any] | None = Field(
        default=None, title="an object", description="Variables for the chat template."
    )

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

    def given(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.model_fields_set}


ALIASES = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "n": "num_return_sequences",
    "stop": "stop_sequences",
    "stop_strings": "stop_sequences",
}

# Settings of transformers and TGI that are not implemented, and the value that turns each off.
NEUTRAL: dict[str, object] = {
    **dict.fromkeys(["num_beams", "num_beam_groups", "best_of", "length_penalty"], 1),
    **dict.fromkeys(["encoder_repetition_penalty", "guidance_scale"], 1),
    **dict.fromkeys(["min_length", "diversity_penalty", "penalty_alpha", "epsilon_cutoff"], 0),
    **dict.fromkeys(["eta_cutoff", "encoder_no_repeat_ngram_size"], 0),
    **dict.fromkeys(["watermark", "early_stopping", "token_healing", "stream"], False),
    **dict.fromkeys(["output_scores", "output_logits", "output_attentions"], False),
    **dict.fromkeys(["output_hidden_states", "return_dict_in_generate"], False),
    **dict.fromkeys(["remove_invalid_values", "clean_up_tokenization_spaces"], False),
    **dict.fromkeys(["force_words_ids", "constraints", "sequence_bias", "dola_layers"], None),
    **dict.fromkeys(["begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"], None),
    **dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config", "top_h"], None),
    **dict.fromkeys(["tools", "tool_choice"], None),
    **dict.fromkeys(["handle_long_generation", "prefix"], None),
}
INERT = frozenset(
    {"use_cache", "pad_token_id", "bos_token_id", "options", "cache_implementation", "low_memory"}
    | {"renormalize_logits", "prompt_lookup_num_tokens", "batch_size"}
)
KNOWN = frozenset({*Parameters.model_fields, *ALIASES, *NEUTRAL, *INERT})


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
            values[name], spelling[name] = value, written
    for name in values.keys() & NEUTRAL.keys():
        if not is_neutral(name, value := values.pop(name)):
            raise RequestError(f"{name} is not supported, got {brief(value)}: leave it out", name)
    return validate(Parameters, values, "parameter", spelling)
