"""Engine options: the same words as arguments, as flags and as CAUSEWAY_* variables."""

import json
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ByteSize, Field

from causeway.base.errors import LoadError, RequestError
from causeway.base.validation import Integer, V, Value, validate

# The hosting runtime's names for some options.
_HOSTED_VARIABLES = {"token": "HF_HUB_TOKEN", "trust_remote_code": "HF_TRUST_REMOTE_CODE"}


def _named_paths(value: object) -> object:
    """Flags give ["name=path", ...], and a variable "name=path,name=path"."""
    if isinstance(value, str):
        value = value.split(",")
    if isinstance(value, list) and all(isinstance(pair, str) for pair in value):
        named = dict(pair.split("=", 1) for pair in value)
        if len(named) == len(value):
            return named
    return value


def _json_text(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value


class Options(Value):
    runner: Literal["auto", "native", "torch"] = Field(
        default="auto",
        title="auto, native or torch",
        description="auto is native if that knows the model, and torch otherwise.",
    )
    device: str = Field(
        default="auto",
        pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$",
        title="auto, cpu, mps, cuda or cuda:N",
        description="auto takes a GPU if there is one. cuda spreads a model too large for one.",
    )
    replicas: Annotated[Integer, Field(ge=1)] | Literal["all"] = Field(
        default=1,
        title="a whole number, 1 or more, or all",
        description="Copies of the model, one to a GPU. Default: all for serve and batch, else 1.",
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto",
        title="auto, float32, bfloat16 or float16",
        description="Precision. auto keeps the weights as stored; float32 rounds nothing.",
    )
    quantize: Literal["int8", "int4"] | None = Field(
        default=None,
        title="int8 or int4",
        description="Round the weights as they load: faster, and lossy.",
    )
    compact_weights: bool = Field(
        default=True,
        title="true or false",
        description="Hold bf16 weights in 12 bits, without loss.",
    )
    speculate: bool = Field(
        default=True,
        title="true or false",
        description="Speculative decoding. It never changes a reply.",
    )
    draft_model: str | os.PathLike[str] = Field(
        default="auto",
        title="a folder, a Hub id, auto, self or none",
        description="A smaller model with the same tokenizer, to guess tokens. Or self, or none.",
    )
    threads: Integer | None = Field(
        default=None,
        ge=1,
        le=1024,
        title="a whole number from 1 to 1024",
        description="CPU threads. Default: the physical cores that this process may use.",
    )
    max_context: Integer | None = Field(
        default=None,
        ge=2,
        title="a whole number, 2 or more",
        description="Most tokens in a prompt and its reply. Default: the model's, if it fits.",
    )
    kv_cache_memory: ByteSize | None = Field(
        default=None,
        gt=0,
        title="a size such as 512MB or 2GiB",
        description="Memory for the KV cache, such as 2GiB. Default: a share of what is free.",
    )
    prefix_cache_memory: ByteSize | None = Field(
        default=None,
        title="a size such as 512MB or 2GiB",
        description="How much of the KV cache keeps old prompts. Default: the weights' size.",
    )
    max_request_memory: ByteSize | None = Field(
        default=None,
        gt=0,
        title="a size such as 512MB or 2GiB",
        description="Most memory for a request's replies. Default: a quarter of what is free.",
    )
    max_request_tokens: Integer = Field(
        default=2**24,
        ge=1,
        title="a whole number, 1 or more",
        description="Most tokens in all of a request's prompts and replies. Default: 16777216.",
    )
    revision: str | None = Field(
        default=None, title="a string", description="Branch, tag or commit of a Hub model."
    )
    token: str | None = Field(
        default=None,
        title="a string",
        repr=False,
        description="Hub token, for a private or gated model.",
    )
    trust_remote_code: bool = Field(
        default=False,
        title="true or false",
        description="Run the Python code that a checkpoint brings.",
    )
    base_model: str | os.PathLike[str] | None = Field(
        default=None,
        title="a folder or a Hub id",
        description="An adapter's base, if not the one it names.",
    )
    adapters: Annotated[dict[str, str | os.PathLike[str]], BeforeValidator(_named_paths)] = Field(
        default={},
        title="distinct names with their paths, as name=path",
        description="name=path of a LoRA adapter that requests choose by adapter_id. Repeatable.",
    )
    tokenizer: str | os.PathLike[str] | None = Field(
        default=None,
        title="a folder or a Hub id",
        description="Where the tokenizer is, for a checkpoint that was saved without one.",
    )
    chat_template: str | os.PathLike[str] | None = Field(
        default=None,
        title="a Jinja template or the path of one",
        description="A chat template, or a file that holds one, in place of the checkpoint's.",
    )

    override_generation_config: Annotated[dict[str, Any], BeforeValidator(_json_text)] = Field(
        default={},
        title="a JSON object",
        description="Keys that replace those of generation_config.json, as a JSON object.",
    )

    @property
    def draft_checkpoint(self) -> str | os.PathLike[str] | None:
        return None if self.draft_model in ("auto", "self", "none") else self.draft_model


def variable_for(option: str) -> str:
    return f"CAUSEWAY_{option.upper()}"


def on_every_gpu(given: Mapping[str, Any]) -> dict[str, Any]:
    """Options for a command that expects many requests at once."""
    return {"replicas": os.environ.get(variable_for("replicas")) or "all", **given}


def read_options(given: Mapping[str, Any]) -> Options:
    return read_settings(Options, given)


def read_settings(kind: type[V], given: Mapping[str, Any]) -> V:
    """The settings that were given, and for the rest what the environment says."""
    values = dict(given)
    spelling = {}
    for name in kind.model_fields:
        for variable in (variable_for(name), _HOSTED_VARIABLES.get(name)):
            if values.get(name) is None and variable and os.environ.get(variable):
                values[name] = os.environ[variable]
                spelling[name] = variable
    try:
        return validate(kind, values, "option", spelling)
    except RequestError as error:
        raise LoadError(str(error)) from None
