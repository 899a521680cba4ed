"""An adapter that was trained on a text model alone, for that model inside a multimodal wrapper.

A classifier's adapter loses its head here, as the service applies that.

PEFT and transformers rename an adapter's tensors by their own rules, but none of those moves a
whole text model to another place.
"""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from causeway.checkpoint.adapter import CONFIG, Adapter
from causeway.checkpoint.names import is_of_text, short_name

_PEFT = "base_model.model."
Saved = dict[str, torch.Tensor]


@contextlib.contextmanager
def under_own_names(model: Any, adapter: Adapter) -> Iterator[tuple[str, Saved]]:
    """Yield a folder that PEFT can load onto `model`, and the tensors in it."""
    import peft

    saved = peft.load_peft_weights(str(adapter.folder.path), device="cpu")
    modules = {short_name(name): name for name, _ in model.named_modules() if is_of_text(name)}

    def own_name(key: str) -> str:
        first, _, rest = short_name(key.removeprefix(_PEFT)).partition(".")
        return f"{_PEFT}{modules[first]}.{rest}" if first in modules else key

    renamed = {
        own_name(key): tensor for key, tensor in saved.items() if not adapter.is_of_head(key)
    }
    if renamed.keys() == saved.keys():
        yield str(adapter.folder.path), saved
        return
    adapted = {key.removeprefix(_PEFT).partition(".lora_")[0] for key in renamed if ".lora_" in key}
    # Stacked experts are named by `target_parameters`, which needs no change.
    targets = sorted(name for name in adapted if not name.endswith((".experts", ".base_layer")))
    config: dict[str, Any] = adapter.config | {"target_modules": targets}
    config |= dict.fromkeys(
        ["task_type", "exclude_modules", "layers_to_transform", "layers_pattern"]
    )
    for key in ("rank_pattern", "alpha_pattern"):
        config[key] = {short_name(name): value for name, value in (config.get(key) or {}).items()}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG).write_text(json.dumps(config))
        tensors = {name: tensor.clone() for name, tensor in renamed.items()}
        save_file(tensors, Path(folder, "adapter_model.safetensors"))
        yield folder, renamed
