"""The model families of the native runner, by their `model_type`."""

from collections.abc import Callable, Mapping
from typing import Any

from causeway.base.errors import UnsupportedError, brief
from causeway.models.families import gemma, gpt2, llama, mistral, qwen, smollm3
from causeway.models.program import Program
from causeway.models.settings import Settings

FAMILIES: dict[str, Callable[[Settings], Program]] = {
    "llama": llama.llama,
    "mistral": mistral.mistral,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "smollm3": smollm3.smollm3,
    "gpt2": gpt2.gpt2,
}


def describe(config: Mapping[str, Any]) -> Program:
    """The program that computes a model, if the native runner can do so exactly."""
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        raise UnsupportedError(f"its architecture is {brief(config.get('model_type'))}")
    settings = Settings(config)
    settings.require("is_causal", True)
    program = family(settings)
    settings.check_all_read()
    return program
