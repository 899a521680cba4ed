"""Checkpoints of normally distributed weights, in the shapes of models that people deploy."""

import json
import shutil
from pathlib import Path

from causeway.base.errors import LoadError
from causeway.checkpoint.folder import Folder
from testbed import tokenizers
from testbed.shapes import SHAPES

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEADLINE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CACHE = Path("build/bench")


def checkpoint(model: str) -> Path:
    """The folder of a shape, a Hub model or a local one."""
    if model not in SHAPES:
        folder = Folder.find(model)
        folder.fetch("model.safetensors")
        return folder.path
    folder = CACHE / model
    if not (folder / "config.json").exists():
        write_shape(folder, SHAPES[model])
    return folder


def as_saved(name: str, size: tuple) -> dict[str, tuple]:
    """transformers 5 holds a layer's experts in two tensors, and saves each expert's own."""
    module, _, fused = name.rpartition(".")
    parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.get(fused)
    if not parts:
        return {name: size}
    experts, rows, columns = size
    each = (rows // len(parts), columns)
    return {f"{module}.{n}.{part}.weight": each for n in range(experts) for part in parts}


def write_shape(folder: Path, shape: dict) -> None:
    """A shard for each layer, so that the whole is never in memory."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    shards: dict[str, dict] = {}
    for name, parameter in model.named_parameters():
        part = name.split(".")[2] if ".layers." in name else name.split(".")[-2]
        shards.setdefault(f"model-{part}.safetensors", {}).update(as_saved(name, parameter.shape))

    def weights(name: str, size: torch.Size) -> torch.Tensor:
        if "norm" in name:
            return torch.ones(size).bfloat16()
        return torch.randn(size, device=device).mul_(0.02).bfloat16().cpu()

    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    for shard, sizes in shards.items():
        tensors = {name: weights(name, size) for name, size in sizes.items()}
        save_file(tensors, folder / shard, {"format": "pt"})
    weight_map = {name: shard for shard, sizes in shards.items() for name in sizes}
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    try:  # llama.cpp converts only tokenizers that it knows
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(Folder.find(SMOLLM2).path / name, folder / name)
    except LoadError:
        tokenizers.save(tokenizers.byte_level(), folder)
    config = shape | {
        "architectures": [type(model).__name__],
        "torch_dtype": "bfloat16",
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    (folder / "config.json").write_text(json.dumps(config))
