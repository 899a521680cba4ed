"""transformers' and PEFT's interfaces over the engine, for handlers with their own logic.

These names import torch only when they are called.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from causeway.base.errors import LoadError, install_hint
from causeway.compat.arguments import find_folder
from causeway.compat.peft import PeftConfig, read_adapter
from causeway.runners.discovery import has_torch

if TYPE_CHECKING:
    from causeway.compat.model import Model

__all__ = [
    "AutoModelForCausalLM",
    "AutoPeftModelForCausalLM",
    "PeftConfig",
    "PeftModel",
    "pipeline",
]


def _require_torch() -> None:
    if not has_torch():
        raise LoadError(f"this interface returns torch tensors: {install_hint('torch')}")


class _AsInTransformers(type):
    def __getattr__(cls, name: str) -> Any:
        """Hand on a class's other methods, such as `register` and `from_config`."""
        if name.startswith("_") or not has_torch():
            raise AttributeError(name)
        return getattr(getattr(importlib.import_module("transformers"), cls.__name__), name)


class AutoModelForCausalLM(metaclass=_AsInTransformers):
    @staticmethod
    def from_pretrained(
        pretrained_model_name_or_path: str | os.PathLike[str], **arguments: Any
    ) -> "Model":
        """Takes transformers' arguments, and Causeway's engine options."""
        _require_torch()
        from causeway.compat.loading import load

        return load(pretrained_model_name_or_path, arguments)


class PeftModel:
    @staticmethod
    def from_pretrained(
        model: Any,
        model_id: str | os.PathLike[str],
        adapter_name: str = "default",
        **arguments: Any,
    ) -> Any:
        """Puts the adapter on `model`, whose weights stay where they are, and returns that."""
        _require_torch()
        from causeway.compat.model import Model

        if not isinstance(model, Model):
            theirs = importlib.import_module("peft").PeftModel
            return theirs.from_pretrained(model, model_id, adapter_name, **arguments)
        model._wrapped = False
        model.load_adapter(model_id, adapter_name, **arguments)
        model._wrapped = True
        model.follow_head()
        return model


class AutoPeftModelForCausalLM:
    @staticmethod
    def from_pretrained(
        pretrained_model_name_or_path: str | os.PathLike[str], **arguments: Any
    ) -> "Model":
        """An adapter, on the base that it names."""
        read_adapter(find_folder(pretrained_model_name_or_path, dict(arguments)))
        if isinstance(arguments.get("config"), PeftConfig):
            arguments.setdefault("base_model", arguments.pop("config").base_model_name_or_path)
        model = AutoModelForCausalLM.from_pretrained(pretrained_model_name_or_path, **arguments)
        model._wrapped = True
        return model


def pipeline(task: str | None = None, model: Any = None, **arguments: Any) -> Any:
    """transformers' pipeline, on the engine if that serves the model and the task."""
    _require_torch()
    from causeway.compat.pipelines import make_pipeline

    return make_pipeline(task, model, arguments)
