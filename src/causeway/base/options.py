"""Engine options: the same words as arguments, as flags and as CAUSEWAY_* variables."""

import json
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ByteSize, Field

from causeway.base.errors import LoadError, RequestError
from causeway.base.validation import Integer, V, Value, option, validate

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


def split_commas(value: object) -> object:
    return value.split(",") if isinstance(value, str) else value


def _json_text(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value


class Options(Value):
    runner: Literal["auto", "native", "torch"] = option(
        "auto", "auto is native if that knows the model, and torch otherwise."
    )
    device: str = option(
        "auto",
        "auto takes a GPU if there is one. cuda spreads a model too large for one.",
        "auto, cpu, mps, cuda or cuda:N",
        pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$",
    )
    replicas: Annotated[Integer, Field(ge=1)] | Literal["all"] = option(
        1,
        "Copies of the model, one to a GPU. Default: all for serve and batch, else 1.",
        "a whole number, 1 or more, or all",
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = option(
        "auto", "Precision. auto keeps the weights as stored; float32 rounds nothing."
    )
    quantize: Literal["int8", "int4"] | None = option(
        None, "Round the weights as they load: faster, and lossy."
    )
    compact_weights: bool = option(True, "Hold bf16 weights in 12 bits, without loss.")
    speculate: bool = option(True, "Speculative decoding. It never changes a reply.")
    draft_model: str | os.PathLike[str] = option(
        "auto",
        "A smaller model with the same tokenizer, to guess tokens. Or self, or none.",
        "a folder, a Hub id, auto, self or none",
    )
    threads: Integer | None = option(
        None, "CPU threads. Default: the physical cores that this process may use.", ge=1, le=1024
    )
    max_context: Integer | None = option(
        None, "Most tokens in a prompt and its reply. Default: the model's, if it fits.", ge=2
    )
    kv_cache_memory: ByteSize | None = option(
        None, "Memory for the KV cache, such as 2GiB. Default: a share of what is free.", gt=0
    )
    prefix_cache_memory: ByteSize | None = option(
        None, "How much of the KV cache keeps old prompts. Default: the weights' size."
    )
    max_request_memory: ByteSize | None = option(
        None, "Most memory for a request's replies. Default: a quarter of what is free.", gt=0
    )
    max_request_tokens: Integer = option(
        2**24, "Most tokens in all of a request's prompts and replies. Default: 16777216.", ge=1
    )
    max_images: Integer = option(16, "Most images in a request. Default: 16.", ge=0)
    max_image_bytes: ByteSize = option(
        ByteSize(20 * 2**20), "Largest file of an image. Default: 20MiB.", gt=0
    )
    max_image_pixels: Integer = option(
        50_000_000, "Most pixels in an image. Default: 50000000.", ge=1
    )
    image_hosts: Annotated[list[str], BeforeValidator(split_commas)] = option(
        [], "Fetch images' URLs from this host, or host:port. Repeatable.", "a list of hosts"
    )
    revision: str | None = option(None, "Branch, tag or commit of a Hub model.")
    token: str | None = option(None, "Hub token, for a private or gated model.", repr=False)
    trust_remote_code: bool = option(False, "Run the Python code that a checkpoint brings.")
    base_model: str | os.PathLike[str] | None = option(
        None, "An adapter's base, if not the one it names.", "a folder or a Hub id"
    )
    adapters: Annotated[dict[str, str | os.PathLike[str]], BeforeValidator(_named_paths)] = option(
        {},
        "name=path of a LoRA adapter that requests choose by adapter_id. Repeatable.",
        "distinct names with their paths, as name=path",
    )
    tokenizer: str | os.PathLike[str] | None = option(
        None,
        "Where the tokenizer is, for a checkpoint that was saved without one.",
        "a folder or a Hub id",
    )
    chat_template: str | os.PathLike[str] | None = option(
        None,
        "A chat template, or a file that holds one, in place of the checkpoint's.",
        "a Jinja template or the path of one",
    )

    override_generation_config: Annotated[dict[str, Any], BeforeValidator(_json_text)] = option(
        {}, "Keys that replace those of generation_config.json, as a JSON object."
    )

    @property
    def draft_checkpoint(self) -> str | os.PathLike[str] | None:
        return None if self.draft_model in ("auto", "self", "none") else self.draft_model


def variable_for(name: str) -> str:
    return f"CAUSEWAY_{name.upper()}"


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
