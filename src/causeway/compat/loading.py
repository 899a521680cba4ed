"""`from_pretrained`'s arguments, as a checkpoint and engine options."""

import logging
import os
from dataclasses import replace
from typing import Any

import torch
import transformers
from pydantic import ByteSize, TypeAdapter
from transformers import AutoConfig, GenerationConfig
from transformers.models.auto import modeling_auto as auto

from causeway.base.errors import LoadError, unknown
from causeway.base.options import Options, read_options
from causeway.checkpoint.checkpoint import Checkpoint
from causeway.compat.arguments import drop_inert, find_folder, require_safetensors
from causeway.compat.backing import Backing, State
from causeway.compat.model import Model, place
from causeway.runners.choice import plan_runner
from causeway.runners.transformers.loading import load_config

logger = logging.getLogger("causeway")

_BALANCED = ("auto", "balanced", "sequential", "balanced_low_0")
_ARGUMENTS = (
    *("torch_dtype", "device_map", "max_memory", "config", "generation_config", "subfolder"),
    *("cache_dir", "local_files_only", "quantization_config", "load_in_4bit", "load_in_8bit"),
)
# Keys of a config that say nothing about the network.
_BOOKKEEPING = ("_name_or_path", "transformers_version", "torch_dtype", "dtype", "use_cache")


def _bitsandbytes(arguments: dict[str, Any]) -> dict[str, Any]:
    """Its settings, from a config or from loose arguments. Empty unless they ask for rounding."""
    config = arguments.pop("quantization_config", None)
    settings = dict(config.to_dict() if hasattr(config, "to_dict") else config or {})
    if config and not settings.keys() & {"load_in_8bit", "load_in_4bit"}:
        raise LoadError(
            "quantization_config must be a BitsAndBytesConfig: "
            "leave it out for a checkpoint that was saved quantised"
        )
    for name in [key for key in arguments if key.startswith(("load_in_", "bnb_", "llm_int8_"))]:
        settings[name] = arguments.pop(name) or settings.get(name)
    if settings.get("load_in_8bit") and settings.get("load_in_4bit"):
        raise LoadError("quantization_config must ask for one of load_in_8bit and load_in_4bit")
    is_asked = settings.get("load_in_8bit") or settings.get("load_in_4bit")
    return {k: v for k, v in settings.items() if v is not None and k[0] != "_"} if is_asked else {}


def _device(device_map: Any) -> str:
    """A map over several devices asks for a model that is spread, which the engine does itself."""
    places = set(device_map.values()) if isinstance(device_map, dict) else {device_map}
    return "auto" if len(places) != 1 or places & set(_BALANCED) else place(places.pop())


def _config_edits(checkpoint: Checkpoint, options: Options, given: Any, **keys: Any) -> Any:
    """Where `config`, and arguments named after its keys, differ from config.json."""
    stored = load_config(checkpoint, options)
    if stray := [name for name in keys if not hasattr(stored, name)]:
        raise LoadError(unknown("option", stray[0], [*Options.model_fields, *_ARGUMENTS]))
    if isinstance(given, str | os.PathLike):
        given = AutoConfig.from_pretrained(given, trust_remote_code=options.trust_remote_code)
    before = stored.to_dict()
    if count := keys.pop("num_labels", None):
        stored.num_labels = count
        keys = {"id2label": stored.id2label, "label2id": stored.label2id} | keys
    wanted = (given.to_dict() if given else {}) | keys
    return {k: v for k, v in wanted.items() if v != before.get(k) and k not in _BOOKKEEPING}


def _within(limits: dict[Any, Any], checkpoint: Checkpoint, options: Options) -> Options:
    """`max_memory` bounds the weights and the KV cache on the device that the model runs on."""
    plan = plan_runner(checkpoint, options)
    kind, _, index = plan.device.partition(":")
    keys = [kind] if kind != "cuda" else [int(index)] if index else set(limits) - {"cpu", "disk"}
    most = sum(TypeAdapter(ByteSize).validate_python(limits.get(key, plan.free)) for key in keys)
    if not keys or most >= plan.free or options.kv_cache_memory:
        return options
    try:
        capacity = replace(plan, free=most).divide()
    except LoadError as error:
        raise LoadError(f"within max_memory, {error}; nothing is offloaded") from None
    size = plan.needs.cache_bytes(capacity.blocks, capacity.window_pages)
    return options.model_copy(update={"kv_cache_memory": size or None})


def is_served(path: str | os.PathLike[str], given: dict[str, Any], classifies: bool) -> bool:
    """Whether a checkpoint is a causal model, perhaps with a vision tower or a simple head."""
    options = read_options(
        {k: given[k] for k in given.keys() & {"base_model", "trust_remote_code"}}
    )
    checkpoint = Checkpoint.of(find_folder(path, dict(given)), options)
    config = checkpoint.config
    kinds = {config.get("model_type"), (config.get("text_config") or {}).get("model_type")}
    if config.get("is_encoder_decoder"):
        return False
    if classifies:
        name = auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(
            str(config.get("model_type"))
        )
        if not name:
            return False
        with torch.device("meta"):
            return hasattr(getattr(transformers, name)(load_config(checkpoint, options)), "score")
    kinds |= {f"{kind}".removesuffix("_text") for kind in kinds}
    is_causal = (
        bool(kinds & auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys()) or checkpoint.has_own_code
    )
    return is_causal or "image_token_id" in config or "image_token_index" in config


def load_or_hand_over(theirs: Any, path: str | os.PathLike[str], given: dict[str, Any]) -> Any:
    """`theirs` is the class of transformers or PEFT that was asked for."""
    classifies = theirs.__name__.endswith("ForSequenceClassification")
    if is_served(path, given, classifies):
        return load(path, given, classifies)
    logger.warning("%s is no causal language model, so transformers runs it", path)
    return theirs.from_pretrained(path, **given)


def load(path: str | os.PathLike[str], given: dict[str, Any], classifies: bool = False) -> Model:
    arguments = dict(given)
    arguments |= arguments.pop("adapter_kwargs", None) or {}
    drop_inert(arguments)
    folder = find_folder(path, arguments)
    dtype = arguments.pop("torch_dtype", None) or arguments.pop("dtype", None)
    arguments.pop("dtype", None)
    bitsandbytes = _bitsandbytes(arguments)
    if bitsandbytes.get("load_in_8bit"):
        arguments["quantize"] = "int8"
    elif dtype and not bitsandbytes:  # beside that, it is only for the other weights
        arguments["dtype"] = str(dtype).removeprefix("torch.")
    if (device_map := arguments.pop("device_map", None)) is not None:
        arguments["device"] = _device(device_map)
    only_safetensors = arguments.pop("use_safetensors", None)
    max_memory = arguments.pop("max_memory", None)
    generation_config = arguments.pop("generation_config", None)
    adapter_name = arguments.pop("adapter_name", None) or "default"
    return_dict = arguments.pop("return_dict", True) is not False
    engine = {name: arguments.pop(name) for name in Options.model_fields if name in arguments}
    options = read_options(engine)
    # Like transformers, run the built-in architecture unless the checkpoint's code is trusted.
    options = options.model_copy(update={"trust_remote_code": options.trust_remote_code})

    checkpoint = Checkpoint.of(folder, options)
    if only_safetensors:
        require_safetensors(checkpoint.base, "model")
        for adapter in checkpoint.adapters.values():
            require_safetensors(adapter.folder, "adapter_model")
    edits = _config_edits(checkpoint, options, arguments.pop("config", None), **arguments)
    checkpoint = checkpoint.edited(config=edits, bitsandbytes=bitsandbytes, sets_defaults=True)
    names = {0: adapter_name} | {n: name for name, n in checkpoint.adapter_numbers.items()}
    adapters = {names[number]: adapter for number, adapter in checkpoint.adapters.items()}
    base = replace(checkpoint, adapters={}, adapter_numbers={})
    if max_memory:
        options = _within(max_memory, checkpoint, options)
    active = adapter_name if 0 in checkpoint.adapters else None
    config = load_config(checkpoint, options)
    if generation_config is None:
        stored = checkpoint.generation_config() | options.override_generation_config
        stored.pop("_from_model_config", None)  # transformers 4 would look for its own hash of it
        generation_config = (
            GenerationConfig.from_dict(stored)
            if stored
            else GenerationConfig.from_model_config(config)
        )
    model = Model(Backing(State(base, options, adapters, active), config), generation_config)
    model._return_dict = return_dict
    model._classifies = classifies
    model.follow_head()
    if device_map is not None:
        model.hf_device_map = {"": model.device.index or model.device.type}
    return model
