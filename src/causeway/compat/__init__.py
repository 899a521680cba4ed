"""transformers' model and pipeline interfaces over the engine, for handlers with their own logic.

These two names import torch only when they are called.
"""

import os
from typing import TYPE_CHECKING, Any

from causeway.base.errors import LoadError, install_hint
from causeway.runners.discovery import has_torch

if TYPE_CHECKING:
    from causeway.compat.model import Model
    from causeway.compat.pipelines import TextGeneration


def _require_torch() -> None:
    if not has_torch():
        raise LoadError(f"this interface returns torch tensors: {install_hint('torch')}")


class AutoModelForCausalLM:
    @staticmethod
    def from_pretrained(
        pretrained_model_name_or_path: str | os.PathLike[str], **arguments: Any
    ) -> "Model":
        """Takes transformers' usual arguments, and Causeway's engine options."""
        _require_torch()
        from causeway.compat.loading import load

        return load(pretrained_model_name_or_path, arguments)


def pipeline(
    task: str = "text-generation", model: Any = None, **arguments: Any
) -> "TextGeneration":
    """`model` is a path, or what `AutoModelForCausalLM.from_pretrained` returned."""
    _require_torch()
    from causeway.compat.pipelines import make_pipeline

    return make_pipeline(task, model, arguments)
