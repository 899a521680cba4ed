"""Everything that a model's name and options point at."""

import os
from dataclasses import dataclass
from typing import Any

from causeway.base.errors import LoadError
from causeway.base.options import Options
from causeway.checkpoint.adapter import CONFIG, Adapter
from causeway.checkpoint.config import read_config
from causeway.checkpoint.folder import Folder

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class Checkpoint:
    folder: Folder  # the one that was named: a model, or an adapter
    base: Folder
    config: dict[str, Any]
    adapters: dict[int, Adapter]  # number 0, if present, serves requests that name no adapter
    adapter_numbers: dict[str, int]
    draft: "Checkpoint | None" = None

    @classmethod
    def open(cls, model: str | os.PathLike[str], options: Options) -> "Checkpoint":
        base = folder = Folder.find(model, options.revision, options.token)
        adapters = {}
        if folder.has(CONFIG):
            adapters[0] = Adapter.read(folder)
            if options.base_model:
                base = Folder.find(options.base_model, token=options.token)
            elif not (folder.has("config.json") and _has_weights(folder)):
                base = adapters[0].find_base(options.token)
        elif options.base_model:
            raise LoadError(
                f"base_model is for an adapter, and {folder.name} is none: leave it out"
            )
        numbers = {name: number for number, name in enumerate(options.adapters, 1)}
        for name, path in options.adapters.items():
            adapters[numbers[name]] = Adapter.read(Folder.find(path, token=options.token))
        draft = None
        if name_or_path := options.draft_checkpoint:
            draft = cls.open(name_or_path, Options(token=options.token))
        return cls(folder, base, read_config(base), adapters, numbers, draft)

    @property
    def tokenizer_folder(self) -> Folder:
        """An adapter that added tokens or a chat template brings its own tokenizer."""
        return self.folder if any(map(self.folder.has, _TOKENIZER_FILES)) else self.base

    def generation_config(self) -> dict[str, Any]:
        name = "generation_config.json"
        return self.folder.read_json(name) or self.base.read_json(name)

    @property
    def has_own_code(self) -> bool:
        return "AutoModelForCausalLM" in (self.config.get("auto_map") or {})


def _has_weights(folder: Folder) -> bool:
    folder.fetch("model.safetensors")
    return any(folder.path.glob("model.safetensors*")) or any(
        folder.path.glob("pytorch_model.bin*")
    )
