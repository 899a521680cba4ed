"""A PEFT adapter's folder."""

import functools
import math
import os
import re
from dataclasses import dataclass
from typing import Any

from causeway.base.errors import LoadError, UnsupportedError, brief
from causeway.checkpoint.folder import Folder
from causeway.checkpoint.formats import pickled, read_tensors
from causeway.checkpoint.names import LEFTOVERS, SCORE, is_of_text, short_name
from causeway.checkpoint.tensors import Tensor

CONFIG = "adapter_config.json"
# Settings that plain LoRA has, or that only concern training. Any other one makes a variant.
_PLAIN = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path"),
    *("revision", "inference_mode", "runtime_config", "megatron_core", "qalora_group_size"),
    *("r", "lora_alpha", "lora_dropout", "fan_in_fan_out", "bias", "use_rslora", "eva_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("rank_pattern", "alpha_pattern", "modules_to_save", "trainable_token_indices"),
    *("init_lora_weights", "ensure_weight_tying"),
}
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
# The variants, and PEFT's other methods, that are known to leave the base model as it is.
_SHARING = [
    *(("use_dora", True), ("lora_bias", True)),
    *(("peft_type", kind) for kind in ("IA3", "LOHA", "LOKR", "ADALORA", "OFT", "HRA", "VERA")),
]
_WEIGHTS = "adapter_model.safetensors"
_PICKLED = "adapter_model.bin"


def base_name(key: str) -> str:
    """A saved tensor's name without PEFT's wrappers."""
    name = re.sub(LEFTOVERS, "", key).removeprefix("base_model.model.")
    return name.replace(".base_layer.", ".").replace(".token_adapter.", ".")


@dataclass(frozen=True)
class Adapter:
    folder: Folder
    config: dict[str, Any]

    @classmethod
    def read(cls, folder: Folder) -> "Adapter":
        if not folder.has(CONFIG):
            raise LoadError(f"{folder.name} has no {CONFIG}: give a folder that PEFT saved")
        config = folder.read_json(CONFIG)
        if config.get("num_virtual_tokens") or config.get("alora_invocation_tokens"):
            raise LoadError(
                f"{folder.name} is an adapter that depends on the prompt's layout (prompt tuning, "
                "prefix tuning or aLoRA), which cannot share a batch: serve it with PEFT itself"
            )
        return cls(folder, config)

    def find_base(self) -> Folder:
        name = str(self.config.get("base_model_name_or_path") or "")
        fix = "name it with the base_model option"
        if not name:
            raise LoadError(f"the adapter {self.folder.name} does not name its base model: {fix}")
        local = next((p for p in (self.folder.path / name, name) if os.path.isdir(p)), None)
        try:
            revision = None if local else self.config.get("revision")
            return Folder.find(local or name, revision, self.folder.hub)
        except LoadError as error:
            raise LoadError(
                f"cannot load the base model of {self.folder.name} ({error}); or {fix}"
            ) from error

    def fetch(self) -> None:
        for name in (_WEIGHTS, _PICKLED):
            self.folder.fetch(name)
            if self.folder.has(name):
                if name == _PICKLED:
                    pickled.check_safe(self.folder.path / name)
                return
        raise LoadError(f"{self.folder.name} has no {_WEIGHTS}: save the adapter again")

    def tensors(self) -> dict[str, Tensor]:
        """Return all but a classifier's head, by the names of the base model's modules."""
        return {name: one for name, one in self._saved().items() if not self.is_of_head(name)}

    def head_tensors(self) -> dict[str, Tensor]:
        saved = self._saved() if self.is_classifier else {}
        return {short_name(name): one for name, one in saved.items() if self.is_of_head(name)}

    def _saved(self) -> dict[str, Tensor]:
        self.fetch()
        return {base_name(k): v for k, v in read_tensors(self.folder, "adapter_model").items()}

    @property
    def is_classifier(self) -> bool:
        saved_whole = self.config.get("modules_to_save") or ()
        return self.config.get("task_type") == "SEQ_CLS" or "score" in saved_whole

    def is_of_head(self, key: str) -> bool:
        return self.is_classifier and short_name(base_name(key)).startswith(SCORE)

    @functools.cached_property
    def changes_towers(self) -> bool:
        """Whether it was trained on a vision tower or a projector too."""
        return not all(map(is_of_text, self.tensors()))

    def variants(self) -> list[tuple[str, Any]]:
        """Return the settings that make it more than a scaled product of two matrices."""
        kind = self.config.get("peft_type", "LORA")
        if kind != "LORA":
            return [("peft_type", kind)]
        found = [(key, value) for key, value in self.config.items() if value and key not in _PLAIN]
        init = self.config.get("init_lora_weights", True)
        return found if init in _PLAIN_INITS else [*found, ("init_lora_weights", init)]

    def unshareable_setting(self) -> str | None:
        """Return a setting with which PEFT may change the base model, if it has one."""
        doubtful = (
            f"{key}={brief(value)}"
            for key, value in self.variants()
            if key != "target_parameters" and (key, value) not in _SHARING
        )
        return next(doubtful, None)

    @functools.cached_property
    def changes_base(self) -> bool:
        """Whether it replaces some of the base's own tensors, and so cannot share the base."""
        if self.unshareable_setting():
            return True
        try:
            return any("lora_" not in name for name in self.tensors())
        except UnsupportedError:
            return True

    def trained_tokens(self, module: str) -> list[int]:
        """The rows of a table that `trainable_token_indices` names."""
        named = self.config.get("trainable_token_indices") or []
        if isinstance(named, dict):
            return next(
                (
                    list(rows)
                    for key, rows in named.items()
                    if f".{module}".endswith(f".{short_name(key)}")
                ),
                [],
            )
        return list(named)

    @property
    def least_vocabulary(self) -> int:
        """Trained tokens may have been added to the base, with only their own rows saved."""
        named = self.config.get("trainable_token_indices") or []
        tables = named.values() if isinstance(named, dict) else [named]
        return 1 + max((row for rows in tables for row in rows), default=-1)

    def misfit(self, where: str) -> LoadError:
        return LoadError(
            f"the adapter {self.folder.name} does not fit this model at {where}: "
            "use the base model that it was trained on"
        )

    def scale(self, module: str, rank: int) -> float:
        alphas = (self.config.get("alpha_pattern") or {}).items()
        matching = (alpha for key, alpha in alphas if re.match(rf"(.*\.)?({key})$", module))
        alpha = float(next(matching, self.config.get("lora_alpha", 8)))
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
