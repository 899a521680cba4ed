"""Checkpoints of normally distributed weights, in the shapes of models that people deploy."""

import json
import math
import random
import shutil
from pathlib import Path

from causeway.base.errors import LoadError
from causeway.checkpoint.folder import Folder
from testbed import tokenizers
from testbed.shapes import SHAPES

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEADLINE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CACHE = Path("build/bench")
_PERIOD = 2**24 - 3  # random numbers repeat after this many, a prime, as drawing billions is slow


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


def as_saved(name: str, size: tuple, is_mxfp4: bool) -> dict[str, tuple]:
    """transformers 5 holds a layer's experts in two tensors, and saves them in other ways."""
    module, _, fused = name.rpartition(".")
    parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.get(fused)
    if not parts:
        return {name: size}
    experts, rows, columns = size
    if is_mxfp4:
        groups = (experts, columns, rows // 32)
        return {f"{name}_blocks": (*groups, 16), f"{name}_scales": groups}
    each = (rows // len(parts), columns)
    return {f"{module}.{n}.{part}.weight": each for n in range(experts) for part in parts}


def write_shape(folder: Path, shape: dict) -> None:
    """Write a shard for each layer, so that the whole is never in memory."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**shape, bos_token_id=1, eos_token_id=2, pad_token_id=0)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    shards: dict[str, dict] = {}
    buffers = (pair for pair in model.named_buffers() if pair[0] in model.state_dict())
    for name, tensor in (*model.named_parameters(), *buffers):
        part = name.split(".")[2] if ".layers." in name else name.split(".")[-2]
        saved = as_saved(name, tensor.shape, "quantization_config" in shape)
        shards.setdefault(f"model-{part}.safetensors", {}).update(saved)

    torch.manual_seed(0)
    normal = torch.randn(_PERIOD).mul_(0.02).bfloat16()
    codes = torch.randint(256, [_PERIOD], dtype=torch.uint8)

    def weights(name: str, size: tuple) -> torch.Tensor:
        if name.endswith("_scales"):
            return torch.full(size, 120, dtype=torch.uint8)
        if "norm" in name or name.endswith("scalar"):
            return torch.ones(size).bfloat16()
        noise = (codes if name.endswith("_blocks") else normal).roll(random.randrange(_PERIOD))
        count = math.prod(size)
        return noise[:count].repeat(-(-count // _PERIOD))[:count].view(size)

    folder.mkdir(parents=True, exist_ok=True)
    random.seed(0)
    for shard, sizes in shards.items():
        tensors = {name: weights(name, size) for name, size in sizes.items()}
        save_file(tensors, folder / shard, {"format": "pt"})
    weight_map = {name: shard for shard, sizes in shards.items() for name in sizes}
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    _write_tokenizer(folder, shape)
    own = {"architectures": [type(model).__name__], "torch_dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config.to_dict() | own))


def _write_tokenizer(folder: Path, shape: dict) -> None:
    """Write one of a kind that llama.cpp's converter takes for this family."""
    if shape["model_type"].startswith("gemma"):
        tokenizer = tokenizers.sentencepiece()
        pieces = tokenizer["model"]["vocab"]
        pieces |= {f"▁{n}x": n for n in range(len(pieces), shape["vocab_size"])}
        tokenizers.save(tokenizer, folder)
        return
    try:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(Folder.find(SMOLLM2).path / name, folder / name)
    except LoadError:
        tokenizers.save(tokenizers.byte_level(), folder)
