"""The model families of the native runner, by their `model_type`."""

from collections.abc import Callable, Mapping
from typing import Any

from causeway.base.errors import UnsupportedError, brief
from causeway.checkpoint.formats.quantized import check_readable
from causeway.models.families import (
    gemma,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mistral,
    olmo,
    phi,
    qwen,
    qwen3_5,
    smollm3,
)
from causeway.models.program import Program
from causeway.models.settings import Settings

FAMILIES: dict[str, Callable[[Settings], Program]] = {
    "llama": llama.llama,
    "mistral": mistral.mistral,
    "mixtral": mistral.mixtral,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_next": qwen3_5.qwen3_next,
    "qwen3_5_text": qwen3_5.qwen3_5,
    "qwen3_5_moe_text": qwen3_5.qwen3_5_moe,
    "lfm2": lfm2.lfm2,
    "lfm2_moe": lfm2.lfm2_moe,
    "gpt_oss": gpt_oss.gpt_oss,
    "phi3": phi.phi3,
    "granite": granite.granite,
    "olmo2": olmo.olmo2,
    "olmoe": olmo.olmoe,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma4.gemma4,
    "smollm3": smollm3.smollm3,
    "gpt2": gpt2.gpt2,
}

# Multimodal models that pass text straight to a text model, and that model's usual type.
_WRAPPERS = {
    **{name: f"{name}_text" for name in ("gemma3", "gemma4", "qwen3_5", "qwen3_5_moe")},
    "lfm2_vl": "lfm2",
    "mistral3": "mistral",
    **dict.fromkeys(["idefics3", "smolvlm", "llava", "llava_next"], "llama"),
}


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    usual = _WRAPPERS.get(str(config.get("model_type")))
    if not usual or not config.get("text_config"):
        return config
    shared = {
        key: config[key] for key in config.keys() & {"quantization_config", "tie_word_embeddings"}
    }
    return {"model_type": usual, **config["text_config"], **shared}


def describe(config: Mapping[str, Any]) -> Program:
    """Return the program that computes a model. Raise UnsupportedError if none is exact."""
    config = text_config(config)
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        raise UnsupportedError(f"its architecture is {brief(config.get('model_type'))}")
    settings = Settings(config)
    settings.require("is_causal", True)
    if quantization := settings.get("quantization_config"):
        check_readable(quantization)
    program = family(settings)
    settings.check_all_read()
    return program
