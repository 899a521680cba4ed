"""Everything that a model's name and options point at."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from causeway.base.errors import LoadError
from causeway.base.options import Options
from causeway.checkpoint.adapter import CONFIG, Adapter
from causeway.checkpoint.config import read_config
from causeway.checkpoint.folder import Folder, Hub
from causeway.checkpoint.formats.quantized import four_bit_kinds
from causeway.checkpoint.formats.rounding import Rounding
from causeway.checkpoint.names import SCORE, short_name
from causeway.checkpoint.pooling import MODULES

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class Edits:
    """What a program has changed in a model through transformers' interface."""

    config: dict[str, Any] = field(default_factory=dict)
    vocabulary: int | None = None  # rows of the embeddings, after `resize_token_embeddings`
    bitsandbytes: dict[str, Any] = field(default_factory=dict)  # a `BitsAndBytesConfig`
    sets_defaults: bool = False  # the program applies generation_config.json itself


@dataclass(frozen=True)
class Checkpoint:
    folder: Folder  # the one that was named: a model, or an adapter
    base: Folder
    config: dict[str, Any]
    adapters: dict[int, Adapter]  # number 0, if present, serves requests that name no adapter
    adapter_numbers: dict[str, int]
    draft: "Checkpoint | None" = None
    edits: Edits = field(default_factory=Edits)
    tokenizer: Folder | None = None  # that the option names

    @classmethod
    def open(cls, model: str | os.PathLike[str], options: Options) -> "Checkpoint":
        return cls.of(Folder.find(model, options.revision, Hub(options.token)), options)

    @classmethod
    def of(cls, folder: Folder, options: Options) -> "Checkpoint":
        base = folder
        hub = folder.hub
        adapters = {}
        if folder.has(CONFIG):
            adapters[0] = Adapter.read(folder)
            if options.base_model:
                base = Folder.find(options.base_model, hub=hub)
            elif not (folder.has("config.json") and _has_weights(folder)):
                base = adapters[0].find_base()
        elif options.base_model:
            raise LoadError(
                f"base_model is for an adapter, and {folder.name} is none: leave it out"
            )
        numbers = {name: number for number, name in enumerate(options.adapters, 1)}
        for name, path in options.adapters.items():
            adapters[numbers[name]] = Adapter.read(Folder.find(path, hub=hub))
        draft = None
        if name_or_path := options.draft_checkpoint:
            draft = cls.of(Folder.find(name_or_path, hub=hub), Options())
        tokenizer = Folder.find(options.tokenizer, hub=hub) if options.tokenizer else None
        return cls(folder, base, read_config(base), adapters, numbers, draft, tokenizer=tokenizer)

    def edited(self, **changes: Any) -> "Checkpoint":
        edits = replace(self.edits, **changes)
        return replace(self, config=read_config(self.base, edits.config), edits=edits)

    def rounding(self, exact: bool) -> Rounding | None:
        """Return how a program's `load_in_4bit` rounds the matrices, if it asked for that."""
        asked = {} if self.config.get("quantization_config") else self.edits.bitsandbytes
        return Rounding(asked, exact) if asked.get("load_in_4bit") else None

    @property
    def four_bit(self) -> str:
        """The kinds of weights that are held in 4 bits as a library made them."""
        return four_bit_kinds(self.config.get("quantization_config") or self.edits.bitsandbytes)

    @property
    def tokenizer_folder(self) -> Folder:
        """An adapter that added tokens or a chat template brings its own tokenizer."""
        own = self.folder if any(map(self.folder.has, _TOKENIZER_FILES)) else self.base
        return self.tokenizer or own

    def generation_config(self) -> dict[str, Any]:
        name = "generation_config.json"
        return dict(self.folder.read_json(name) or self.base.read_json(name))

    @property
    def is_classifier(self) -> bool:
        """Whether the base has a trained head in place of its language-model head."""
        return "ForSequenceClassification" in str(self.config.get("architectures"))

    @property
    def needs_no_head(self) -> bool:
        return self.is_classifier or self.base.has(MODULES)

    def without_own_head(self, names: Iterable[str]) -> list[str]:
        """Leave out the tensors of a classifier's head, which no runner applies."""
        return [n for n in names if not (self.is_classifier and short_name(n).startswith(SCORE))]

    @property
    def has_own_code(self) -> bool:
        return "AutoModelForCausalLM" in (self.config.get("auto_map") or {})

    @property
    def has_unfamiliar_code(self) -> bool:
        """Whether its own model class is named unlike the built-in one of its `model_type`.

        Many checkpoints still carry code that transformers has since adopted under the same name.
        """
        if not self.has_own_code:
            return False
        own = str(self.config["auto_map"]["AutoModelForCausalLM"]).rpartition(".")[2].lower()
        family = re.sub(r"_text$|[_-]", "", str(self.config.get("model_type")))
        return not re.fullmatch(f"{re.escape(family)}(forcausallm|lmheadmodel)", own)


def _has_weights(folder: Folder) -> bool:
    folder.fetch("model.safetensors")
    return any(folder.path.glob("model.safetensors*")) or any(
        folder.path.glob("pytorch_model.bin*")
    )
