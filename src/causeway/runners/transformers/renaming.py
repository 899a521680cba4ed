"""An adapter that was trained under other module names than the loaded model has.

It may have been trained on a multimodal wrapper or on its text model, and transformers 4.52 moved
the wrappers' modules.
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
    """A folder that PEFT can load onto `model`, and the tensors in it."""
    import peft

    saved = peft.load_peft_weights(str(adapter.folder.path), device="cpu")
    modules = {short_name(name): name for name, _ in model.named_modules() if is_of_text(name)}

    def own_name(key: str) -> str:
        short = short_name(key.partition(_PEFT)[2])
        first, _, rest = short.partition(".")
        return f"{_PEFT}{modules[first]}.{rest}" if first in modules else key

    renamed = {own_name(k): v for k, v in saved.items() if is_of_text(k.partition(_PEFT)[2])}
    if renamed.keys() == saved.keys():
        yield str(adapter.folder.path), saved
        return
    targets = {key.removeprefix(_PEFT).partition(".lora_")[0] for key in renamed if ".lora_" in key}
    config: dict[str, Any] = adapter.config | {
        "target_modules": sorted(targets),
        "exclude_modules": None,
    }
    config |= {"layers_to_transform": None, "layers_pattern": None}
    for key in ("rank_pattern", "alpha_pattern"):
        config[key] = {short_name(name): value for name, value in (config.get(key) or {}).items()}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG).write_text(json.dumps(config))
        save_file(
            {k: v.clone() for k, v in renamed.items()}, Path(folder, "adapter_model.safetensors")
        )
        yield folder, renamed
